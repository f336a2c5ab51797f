"""Host time of forward and backward, with and without capture, for models as TPU users write them.

The two take turns. Run `fsdp` apart from the others, because SPMD holds for a whole process.
"""

import argparse
import functools
import os
import statistics
import time
import warnings

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("CPU_NUM_DEVICES", "4")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import torch
import torch_xla
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn

import xla_optim
from xla_optim.capturing import payoff

WIDTH, BLOCKS, LAYERS, ROWS, LENGTH, TOKENS = 64, 16, 8, 4, 16, 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            *(nn.Linear(WIDTH, WIDTH) for _ in "ab"),
        )

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Scoped(Block):
    def forward(self, x):
        with xp.Trace("block"):
            return super().forward(x)


class Cut(nn.Linear):
    """The worst case: Python that cannot be recorded stands after every op."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        x = super().forward(x)
        time.time()
        return x


class Stack(nn.Module):
    def __init__(self, block, scans=False):
        super().__init__()
        self.first, self.scans = nn.Linear(WIDTH, WIDTH), scans
        self.blocks = nn.Sequential(*(block() for _ in range(BLOCKS)))

    def forward(self, x):
        from torch_xla.experimental.scan_layers import scan_layers

        x = self.first(x)
        return (scan_layers(self.blocks, x) if self.scans else self.blocks(x)).square().mean()


def stack(*options):
    return Stack(*options).to("xla"), lambda model: model(torch.ones(ROWS, LENGTH, WIDTH).to("xla"))


def llama(wraps_layers, checkpoints=False):
    """Wrapped by the Trainer's own function."""
    import transformers
    from transformers.integrations.tpu import wrap_model_xla_fsdp

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, vocab_size=TOKENS, use_cache=False, **sizes
    )
    model, mesh = transformers.LlamaForCausalLM(config).to("xla"), xs.get_global_mesh()
    if wraps_layers:
        settings = {"min_num_params": 0, "xla_fsdp_grad_ckpt": checkpoints}
        model = wrap_model_xla_fsdp(
            model, argparse.Namespace(fsdp_config=settings, xla_fsdp_config={}), True
        )
    for param in () if wraps_layers else model.parameters():
        xs.mark_sharding(param, mesh, ("fsdp", None)[: param.ndim])

    def loss_of(model):
        tokens = torch.ones(ROWS, LENGTH, dtype=torch.long).to("xla")
        xs.mark_sharding(tokens, mesh, ("fsdp", None))
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss_of


MODELS = {
    "plain": {
        "16 blocks, each in a scope": functools.partial(stack, Scoped),
        "16 blocks under scan_layers": functools.partial(stack, Block, True),
        "a break after every op": functools.partial(stack, Cut),
    },
    "fsdp": {
        "Llama with mark_sharding on its weights": functools.partial(llama, False),
        "Llama with FSDPv2 on each layer": functools.partial(llama, True),
        "the same, with checkpointing": functools.partial(llama, True, True),
    },
}


def host_ms(model, loss_of):
    start = time.thread_time()
    loss_of(model).backward()
    elapsed = time.thread_time() - start
    model.zero_grad()
    torch_xla.sync(wait=True)
    return 1e3 * elapsed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--steps", type=int, default=15, help="timed ones")
    args = parser.parse_args()
    if args.kind == "fsdp":
        xr.use_spmd()
        xs.set_global_mesh(xs.Mesh(range(4), (4, 1), ("fsdp", "tensor")))
    warnings.filterwarnings("ignore", "For backward hooks")
    torch.autograd.set_multithreading_enabled(False)  # Backward then counts as this thread's time.
    print("| model | uncaptured ms | captured ms | ratio |\n|---|---|---|---|")
    for title, build in MODELS[args.kind].items():
        (usual, loss_of), (captured, _) = build(), build()
        xla_optim.capture(captured)
        warm_up = 2 + payoff.PATIENCE
        rows = [
            [host_ms(x, loss_of) for x in (usual, captured)] for _ in range(warm_up + args.steps)
        ]
        before, after = map(statistics.median, zip(*rows[warm_up:], strict=True))
        print(f"| {title} | {before:.1f} | {after:.1f} | {before / after:.2f}x |", flush=True)
