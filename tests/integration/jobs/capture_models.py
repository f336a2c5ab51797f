"""Unchanged models of transformers, and the frameworks around them, with and without capture."""

import sys

import peft
import torch
import transformers as tf
from capture.runs import Job, Net, assert_as_uncaptured, compare, run_checks, sgd, traced

import xla_optim

from support.training import sync, xla_counts

STEPS = 20
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def text():
    """Rows that are padded to different lengths."""
    tokens, mask = torch.randint(1, 16, (2, 6)), torch.arange(6) < torch.randint(2, 6, (2, 1))
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def images():
    return {"pixel_values": torch.randn(2, 1, 8, 8), "labels": torch.randint(2, (2,))}


def trains_as_usual(build, batch, *, recordings=1, may_warn=False):
    steps = []

    def program(wrap):
        model, losses = wrap(build().to("xla").train()), []
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = xla_optim.AdamW(trained, lr=0.01)
        sync()
        for _ in range(STEPS):
            inputs = {key: x.to("xla") for key, x in batch().items()}
            with xla_counts() as counts, traced() as ops:
                loss = model(**inputs).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                sync()
            steps.append((counts, ops))
            losses.append(loss.item())
        return losses, dict(model.state_dict())

    assert_as_uncaptured(program, nodes=STEPS * 2 * recordings, may_warn=may_warn)
    usual = steps[STEPS - 1][1]
    for counts, ops in steps[STEPS + 3 :]:
        assert (counts.compiles, counts.host_reads, counts.executions) == (0, 0, 1), counts
        assert ops.products == 0 and ops.ops < usual.ops, (ops, usual)


def new_gpt2():
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=16, bos_token_id=1, eos_token_id=1, **sizes))


def gpt2():
    trains_as_usual(new_gpt2, text)


def llama_with_lora():
    def build():
        config = tf.LlamaConfig(vocab_size=16, attention_dropout=0.1, **SIZES)
        lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
        return peft.get_peft_model(tf.LlamaForCausalLM(config), lora)

    trains_as_usual(build, text)


def bert():
    trains_as_usual(lambda: tf.BertForMaskedLM(tf.BertConfig(vocab_size=16, **SIZES)), text)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    trains_as_usual(lambda: tf.T5ForConditionalGeneration(config), text)


def whisper():
    sizes = {
        f"{x}_{y}": n
        for x in ("encoder", "decoder")
        for y, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
    }
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
    )
    config = tf.WhisperConfig(
        vocab_size=16, num_mel_bins=4, d_model=8, max_source_positions=4, **sizes, **tokens
    )
    trains_as_usual(
        lambda: tf.WhisperForConditionalGeneration(config),
        lambda: {"input_features": torch.randn(2, 4, 8), "labels": text()["labels"]},
    )


def gemma3():
    config = tf.Gemma3TextConfig(
        vocab_size=16, head_dim=4, num_key_value_heads=1, sliding_window=4, **SIZES
    )
    trains_as_usual(lambda: tf.Gemma3ForCausalLM(config), text)


def deberta():
    config = tf.DebertaV2Config(
        vocab_size=16,
        relative_attention=True,
        position_buckets=4,
        pos_att_type=["p2c", "c2p"],
        **SIZES,
    )
    trains_as_usual(lambda: tf.DebertaV2ForMaskedLM(config), text)


def bloom():
    """Its activation is a custom autograd Function."""
    config = tf.BloomConfig(vocab_size=16, hidden_size=8, n_layer=2, n_head=2, hidden_dropout=0.1)
    trains_as_usual(lambda: tf.BloomForCausalLM(config), text)


def swish_of_timm():
    from timm.layers.activations_me import SwishMe

    compare(lambda job: job.run(3), build=lambda: Net(norm=lambda _: SwishMe()))


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = tf.ResNetConfig(num_channels=1, layer_type="basic", **sizes)
    trains_as_usual(lambda: tf.ResNetForImageClassification(config), images)


def vit():
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    config = tf.ViTConfig(image_size=8, patch_size=4, num_channels=1, **dropout, **SIZES)
    trains_as_usual(lambda: tf.ViTForImageClassification(config), images)


def batch_encoding():
    class Encoded(Job):
        def batch(self):
            return tf.BatchEncoding({"inputs": super().batch().cpu()}).to("xla")

        def step(self, batch):
            return super().step(**batch)

    compare(lambda job: job.run(4), "step", kind=Encoded)


def accelerate_accumulates():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=4)

    class Accelerated(Job):
        def step(self, inputs):
            loss = self.model(inputs).square().mean()
            accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return {"loss": loss.detach()}

    def script(job):
        job.model, job.optimizer = accelerator.prepare(job.model, job.optimizer)
        biases = [job.model.head.bias.item()]
        for _ in range(12):
            with accelerator.accumulate(job.model):
                biases.append(job.run(1).model.head.bias.item())
        assert len(set(biases)) == 4, biases
        job.optimizer = job.optimizer.optimizer

    for part in ("model", "step"):
        # accelerate's division of the loss is a recording of its own.
        compare(script, part, nodes=2 if part == "model" else 4, kind=Accelerated)


def lightning_step():
    import lightning as L
    from lightning.fabric.accelerators import XLAAccelerator

    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)  # The real one looks for a TPU.

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Net()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    class Counting(L.Callback):
        def on_train_batch_start(self, *_):
            self.counting = traced()
            steps.append(self.counting.__enter__())

        def on_train_batch_end(self, *_):
            self.counting.__exit__(None, None, None)

    def fit(wrap, part):
        module = Module()
        if part == "model":
            wrap(module.model)
        else:
            module.training_step = wrap(module.training_step)
        off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        off["enable_model_summary"] = False
        trainer = L.Trainer(accelerator="tpu", devices=1, max_epochs=1, callbacks=Counting(), **off)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(6, 5, 4), batch_size=None))
        return dict(module.state_dict())

    for part in ("model", "step"):
        steps = []
        assert_as_uncaptured(lambda wrap, part=part: fit(wrap, part), nodes=12)
        assert steps[11].products == 0 < steps[5].products, (part, steps)


CHECKS = [
    gpt2,
    llama_with_lora,
    bert,
    t5,
    whisper,
    gemma3,
    deberta,
    bloom,
    swish_of_timm,
    resnet,
    vit,
]
# Last, since these leave global state behind.
CHECKS += [batch_encoding, accelerate_accumulates, lightning_step]
run_checks(*(check for check in CHECKS if check.__name__ in sys.argv[1:] or not sys.argv[1:]))
