"""What the benchmark trains: the reference model, and the parameter shapes of real ones."""

import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Shapes = list[tuple[int, ...]]
Batch = dict[str, Tensor]  # The keyword arguments of the model's forward.

# The transformers models are as deep as real ones but narrow, so that tracing is the cost.
LAYERS, WIDTH, HEADS = 12, 64, 4
ROWS, LENGTH = 2, 16
TOKENS = 256  # Batches use this many of the vocabulary's tokens.
IGNORED_LABEL = -100


class Workload(NamedTuple):
    """A model that the benchmark trains, together with its batches."""

    build: Callable[[torch.device], nn.Module]
    batch: Callable[[], Batch]
    loss_of: Callable[[Any], Tensor] = lambda output: output
    packages: tuple[str, ...] = ()  # What `build` imports, beyond our own dependencies.


def reference_model() -> nn.Module:
    """100 small linear layers: 200 tensors, so tracing is nearly all of the cost."""
    widths = [10, *[100] * 99]
    hidden = [layer for width in widths[:-1] for layer in (nn.Linear(width, 100), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], 1))


class _Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = reference_model()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.model(inputs), targets)


class _SmallGPT2(nn.Module):
    """GPT-2's twelve blocks, with dropout, at a width of 64."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 64), nn.Parameter(torch.zeros(16, 64))
        block = nn.TransformerEncoderLayer(
            64, 4, 256, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, 12, nn.LayerNorm(64), enable_nested_tensor=False)
        self.mask: Tensor
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(tokens) + self.positions, self.mask, is_causal=True)
        return nn.functional.cross_entropy((hidden @ self.tokens.weight.T).transpose(1, 2), targets)


def _transformers_gpt2(device: torch.device) -> nn.Module:
    transformers = importlib.import_module("transformers")
    config = transformers.GPT2Config(n_layer=LAYERS, n_embd=WIDTH, n_head=HEADS)
    model = transformers.GPT2LMHeadModel(config).to(device)
    model.tie_weights()  # Moving to XLA gives the output layer its own copy of the embedding.
    assert isinstance(model, nn.Module)
    return model


def _llama_with_lora(device: torch.device) -> nn.Module:
    transformers, peft = importlib.import_module("transformers"), importlib.import_module("peft")
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=HEADS,
        attention_dropout=0.1,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    model: nn.Module = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    return model.to(device)


def _padded_batch() -> Batch:
    """Every row is padded: transformers drops a mask of all ones, which changes the graph."""
    tokens = torch.randint(TOKENS, (ROWS, LENGTH))
    is_real = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (ROWS, 1))
    return {
        "input_ids": tokens,
        "attention_mask": is_real.long(),
        "labels": tokens.masked_fill(~is_real, IGNORED_LABEL),
    }


_loss_of = operator.attrgetter("loss")
TRANSFORMERS = {
    "transformers-gpt2": Workload(_transformers_gpt2, _padded_batch, _loss_of, ("transformers",)),
    "transformers-llama-lora": Workload(
        _llama_with_lora, _padded_batch, _loss_of, ("transformers", "peft")
    ),
}
TRAINED = {
    "reference": Workload(
        lambda device: _Regression().to(device),
        lambda: {"inputs": torch.randn(1, 10), "targets": torch.randn(1, 1)},
    ),
    "small-gpt2": Workload(
        lambda device: _SmallGPT2().to(device),
        lambda: {"tokens": torch.randint(256, (2, 16)), "targets": torch.randint(256, (2, 16))},
    ),
    **TRANSFORMERS,
}


def _linear(inputs: int, outputs: int) -> Shapes:
    return [(outputs, inputs), (outputs,)]


def _norm(width: int) -> Shapes:
    return [(width,), (width,)]


def _block(attention: Shapes) -> Shapes:
    feed_forward = _linear(768, 3072) + _linear(3072, 768)
    return attention + _linear(768, 768) + _norm(768) + feed_forward + _norm(768)


def _gpt2() -> Shapes:
    return [(50257, 768), (1024, 768), *_block(_linear(768, 2304)) * 12, *_norm(768)]


def _bert() -> Shapes:
    embeddings: Shapes = [(30522, 768), (512, 768), (2, 768), *_norm(768)]
    return embeddings + _block(_linear(768, 768) * 3) * 12 + _linear(768, 768)


def _resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), *_norm(outputs)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return shapes + _linear(channels, 1000)


def _lora() -> Shapes:
    """Rank 8 on six projections in each of 24 layers of width 1,024."""
    adapter: Shapes = [(8, 1024), (1024, 8)]
    return adapter * 6 * 24


def _llama() -> Shapes:
    """22 layers and a tied embedding: 200 tensors. The 155 matrices are too large to pack."""
    width, key_width, hidden = 160, 120, 432
    attention: Shapes = [(width, width), (key_width, width), (key_width, width), (width, width)]
    feed_forward: Shapes = [(hidden, width), (hidden, width), (width, hidden)]
    layer = [*attention, *feed_forward, (width,), (width,)]
    return [(1024, width), *layer * 22, (width,)]


SHAPE_SETS: dict[str, Callable[[], Shapes]] = {
    "gpt2": _gpt2,
    "bert": _bert,
    "resnet50": _resnet50,
    "lora": _lora,
    "llama": _llama,
}
NAMES = (*TRAINED, *SHAPE_SETS)
