"""Unchanged transformers models, as deep as real ones but narrow, so that tracing is the cost."""

import importlib
import operator

import torch
from torch import nn

from xla_optim.tools.bench.workload import Batch, Workload

LAYERS, WIDTH, HEADS = 12, 64, 4
ROWS, LENGTH = 2, 16
TOKENS = 256  # Batches use this many of the vocabulary's tokens.
IGNORED_LABEL = -100


def _gpt2(device: torch.device) -> nn.Module:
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
WORKLOADS = {
    "transformers-gpt2": Workload(_gpt2, _padded_batch, _loss_of, ("transformers",)),
    "transformers-llama-lora": Workload(
        _llama_with_lora, _padded_batch, _loss_of, ("transformers", "peft")
    ),
}
