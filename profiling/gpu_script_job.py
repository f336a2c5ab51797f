"""Two fine-tuning scripts as they are written for GPUs, which `gpu_scripts.py` runs.

They import nothing of ours. Like `trainer_job.py`, they wait for a line on stdin after each turn.
"""

import argparse
import tempfile

import torch
import torch_xla
import transformers
from trainer_job import ACCUMULATION, HEADS, LENGTH, ROWS, TOKENS, WIDTH, Clock, llama


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(TOKENS)}, unk_token="w1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w2"
    )


def sft(args, folder):
    import datasets
    import trl

    steps = args.turns * args.steps
    # Every row is padded: transformers drops a mask of all ones, which changes the graph.
    lengths = torch.randint(LENGTH // 2, LENGTH, (steps * ROWS * ACCUMULATION,))
    rows = [torch.randint(3, TOKENS // 8, (length,)).tolist() for length in lengths]
    nearest = {"optim": "adamw_torch", "gradient_checkpointing": False}
    config = trl.SFTConfig(
        folder,
        **(nearest if args.nearest else {"optim": "adamw_8bit"}),
        bf16=False,
        learning_rate=1e-3,
        max_steps=steps,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATION,
        pad_to_multiple_of=LENGTH,
        logging_steps=args.steps,
        save_strategy="no",
        disable_tqdm=True,
    )
    trl.SFTTrainer(
        model=llama(args.layers),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer(),
        callbacks=[Clock()],
    ).train()


def diffusion_models(layers):
    """Stable Diffusion's three networks, narrow, and with half of the U-Net's four levels."""
    import diffusers
    import peft

    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
    )
    text = transformers.CLIPTextConfig(
        vocab_size=TOKENS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
    )
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(WIDTH, WIDTH),
        layers_per_block=1 + (layers > 1),
        cross_attention_dim=WIDTH,
    )
    models = [x.requires_grad_(False) for x in (vae, transformers.CLIPTextModel(text), unet)]
    # At this rank the adapters are large enough for 8-bit state.
    unet.add_adapter(peft.LoraConfig(r=WIDTH, target_modules=["to_k", "to_q", "to_v", "to_out.0"]))
    return [model.to("xla") for model in models]


def diffusion(args, _):
    import bitsandbytes
    import diffusers

    vae, text_encoder, unet = diffusion_models(args.layers)
    params = [param for param in unet.parameters() if param.requires_grad]
    if not args.nearest:
        unet.enable_gradient_checkpointing()
    optimizer = (torch.optim.AdamW if args.nearest else bitsandbytes.optim.AdamW8bit)(params, 1e-3)
    schedule, clock = diffusers.DDPMScheduler(), Clock()
    for _ in range(args.turns):
        for _ in range(args.steps):
            pixels, tokens = torch.randn(ROWS, 3, 8, 8), torch.randint(TOKENS, (ROWS, LENGTH))
            latents = vae.encode(pixels.to("xla")).latent_dist.sample() * vae.config.scaling_factor
            noise, times = torch.randn_like(latents), torch.randint(1000, (ROWS,)).to("xla")
            words = text_encoder(tokens.to("xla"), return_dict=False)[0]
            noisy = schedule.add_noise(latents, noise, times)
            prediction = unet(noisy, times, words, return_dict=False)[0]
            loss = torch.nn.functional.mse_loss(prediction, noise)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            clock.on_step_end()
        clock.end_turn(loss.item())


SCRIPTS = {"sft": sft, "diffusion": diffusion}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", choices=SCRIPTS)
    parser.add_argument("--nearest", action="store_true", help="as plain torch_xla can run it")
    for option in ("--layers", "--turns", "--steps"):
        parser.add_argument(option, type=int, required=True)
    args = parser.parse_args()
    # The backward pass then runs on this thread, and counts towards its CPU time.
    with tempfile.TemporaryDirectory() as folder, torch.autograd.set_multithreading_enabled(False):
        for name in args.scripts:
            transformers.set_seed(0)
            torch_xla.manual_seed(0)
            SCRIPTS[name](args, folder)
