"""Scripts that were written for GPUs, and know nothing of xla_optim. Each prints one result."""

import json
import sys
import warnings

import tokenizers
import torch
import torch_xla
import transformers
from torch_xla.debug import metrics

TOKENS = 32


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(TOKENS)}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2"
    )


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=2 * TOKENS, **sizes)
    return transformers.LlamaForCausalLM(config)


def arguments(kind, **options):
    quiet = {"save_strategy": "no", "disable_tqdm": True, "bf16": False}
    return kind(
        "out", **quiet | {"per_device_train_batch_size": 2, "learning_rate": 0.01} | options
    )


def coded(model, optimizer):
    states = {name: optimizer.state[param] for name, param in model.named_parameters()}
    return [name for name, state in states.items() if "second_moment_codes" in state]


def sft_trainer(rows, **options):
    import datasets
    import trl

    return trl.SFTTrainer(
        model=llama(),
        args=arguments(trl.SFTConfig, pad_to_multiple_of=4, **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer(),
    )


def sft():
    trainer = sft_trainer([[3, 4, 5]] * 8, optim="adamw_8bit", max_steps=4, logging_steps=1)
    trainer.train()
    return {
        "losses": [x["loss"] for x in trainer.state.log_history if "loss" in x],
        "is checkpointing": trainer.args.gradient_checkpointing,
        "coded": coded(trainer.model, trainer.optimizer),
    }


def dpo():
    import datasets
    import trl

    pairs = {"prompt": ["w3 w4"] * 6, "chosen": [" w5 w6"] * 6, "rejected": [" w7"] * 6}
    trainer = trl.DPOTrainer(
        model=llama(),
        ref_model=llama(),
        args=arguments(trl.DPOConfig, max_steps=3, logging_steps=1),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer(),
    )
    obstacles = sys.modules["xla_optim.capturing.obstacles"]
    obstacles.reported.clear()  # As in a process of its own.
    trainer.train()
    return [x["loss"] for x in trainer.state.log_history if "loss" in x]


def sft_with_three_lengths():
    rows = [[3] * length for length in (3, 3, 3, 7, 3, 11, 3, 3, 3, 3, 3, 3) for _ in range(2)]
    options = {"train_sampling_strategy": "sequential", "shuffle_dataset": False}
    sft_trainer(rows, optim="adamw_torch", max_steps=12, logging_steps=8, **options).train()


def trainers_names():
    found = {}
    for name in (
        "paged_adamw_8bit",
        "paged_adamw_32bit",
        "adamw_torch_8bit",
        "schedule_free_adamw",
    ):
        model = llama()
        job = transformers.Trainer(
            model=model, args=arguments(transformers.TrainingArguments, optim=name)
        )
        optimizer = job.create_optimizer()
        optimizer.init_state()
        found[name] = len(coded(model, optimizer))
    return found


def diffusion():
    import bitsandbytes
    import diffusers
    import peft

    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    vae = diffusers.AutoencoderKL(**blocks, mid_block_add_attention=False)
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=64,
        attention_head_dim=2,
        **blocks,
    )
    text_encoder = llama().model
    for model in (vae, unet, text_encoder):
        model.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=64, target_modules=["to_k", "to_v"]))
    unet.enable_gradient_checkpointing()
    vae, unet, text_encoder = (model.to("xla") for model in (vae, unet, text_encoder))
    optimizer = bitsandbytes.optim.AdamW8bit([x for x in unet.parameters() if x.requires_grad])
    pixels, tokens, losses = torch.randn(2, 3, 4, 4), torch.ones(2, 3, dtype=torch.long), []
    for _ in range(4):
        before = metrics.metric_data("LazyTracing")[0]
        latents = vae.encode(pixels.to("xla")).latent_dist.mode()
        words = text_encoder(tokens.to("xla"), use_cache=False)[0]
        loss = unet(latents, torch.ones(2).to("xla"), words).sample.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        losses.append(loss.item())
    traced = metrics.metric_data("LazyTracing")[0] - before
    return {"losses": losses, "traced": traced, "coded": coded(unet, optimizer)}


def cached_ranking():
    """Its second forward pass must draw the dropout of its first."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    class Embedding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(TOKENS, 8)

        def forward(self, features, **_):
            rows = torch.nn.functional.dropout(self.table(features["input_ids"]).mean(1))
            return features | {"sentence_embedding": rows}

    model, passes = st.SentenceTransformer(modules=[Embedding()], device="xla"), []
    model.register_forward_hook(lambda *call: passes.append(call[2]["sentence_embedding"].detach()))
    columns = [{"input_ids": torch.randint(TOKENS, (4, 3)).to("xla")} for _ in range(2)]
    losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)(columns, None).backward()
    return torch.stack(passes).cpu().view(2, -1).tolist()


def accelerate_state():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), torch.nn.Linear(4, 4)
    loader = torch.utils.data.DataLoader(torch.randn(4, 4), batch_size=2)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    weights = []
    for change in (accelerator.save_state, accelerator.load_state, id):
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
        weights.append(model.weight.cpu().tolist())
        change("state")
    return weights


if __name__ == "__main__":
    for name in sys.argv[1:]:
        transformers.set_seed(0)
        torch_xla.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = globals()[name]()
        ours = [str(x.message) for x in caught if str(x.message).startswith("xla_optim")]
        print("\nresult", json.dumps({name: result, f"warnings of {name}": ours}), flush=True)
