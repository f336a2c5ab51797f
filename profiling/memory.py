"""Counts the bytes that each choice of optimizer keeps on a device, for each parameter.

The parameters are those of a GPT-2 block, replicated over four XLA:CPU devices under SPMD.
`python profiling/compilers --tables memory` shows what the update needs while it runs.
"""

import os

import torch
import torch_xla
import torch_xla.distributed.spmd as xs

import xla_optim
from native import BLOCK

DEVICES = 4
EIGHT_BITS = {"state_bits": 8}
STOCHASTIC, MASTER = {"rounding": "stochastic"}, {"master_weights": True}
# Each choice has an optimizer, the weights' dtype, the options, and whether the state is sharded.
CHOICES = [
    ("AdamW", torch.float32, {}, False),
    ("AdamW", torch.float32, {"state_dtype": torch.bfloat16}, False),
    ("AdamW", torch.float32, EIGHT_BITS, False),
    ("AdamW", torch.float32, {}, True),
    ("AdamW", torch.float32, EIGHT_BITS, True),
    ("RMSprop", torch.float32, {}, False),
    ("RMSprop", torch.float32, EIGHT_BITS, False),
    ("AdEMAMix", torch.float32, {}, False),
    ("AdEMAMix", torch.float32, EIGHT_BITS, False),
    ("Adafactor", torch.float32, {}, False),
    *(
        ("AdamW", torch.bfloat16, mode | bits, False)
        for mode in (MASTER, {"rounding": "kahan"}, STOCHASTIC)
        for bits in ({}, EIGHT_BITS)
    ),
]


def bytes_on_one_device(tensor, mesh):
    if mesh is None or tensor.device.type != "xla":
        return tensor.nbytes
    return xs.XLAShardedTensor(tensor.detach()).local_shards[0].data.nbytes


def measure(name, dtype, options, mesh):
    """The bytes of state and of weights for each parameter. Without a mesh, nothing is sharded."""
    params = [torch.zeros(shape, dtype=dtype).to("xla").requires_grad_() for shape in BLOCK]
    optimizer = getattr(xla_optim, name)(params, **options)
    if mesh is not None:
        optimizer.shard_state(mesh, "data")
    optimizer.init_state()
    torch_xla.sync(wait=True)
    state = [value for entries in optimizer.state.values() for value in entries.values()]
    count = sum(map(torch.numel, params))
    return [sum(bytes_on_one_device(x, mesh) for x in kept) / count for kept in (state, params)]


if __name__ == "__main__":
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(DEVICES))
    torch_xla.runtime.use_spmd()
    mesh = xs.Mesh(list(range(DEVICES)), (DEVICES,), ("data",))
    print("| optimizer | weights | options | state | state and weights |\n|---|---|---|---|---|")
    for name, dtype, options, is_sharded in CHOICES:
        state, weights = measure(name, dtype, options, mesh if is_sharded else None)
        words = [f"{key}={value}" for key, value in options.items()] + ["shard_state"] * is_sharded
        cells = [name, str(dtype), ", ".join(words), f"{state:.3f}", f"{state + weights:.3f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
