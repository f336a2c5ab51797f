"""What each kind of device pays for. `profiling/compilers` shows the figures behind it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xla_optim import config
from xla_optim.compat import spmd, xla_runtime

# Packing trades a device copy for host time, which only pays for small tensors.
PACKED_ELEMENTS = 2**14
# For tensors up to this size, such as biases and norms, that copy costs next to nothing.
SHORT_ROW_ELEMENTS = 2**10


def rows_per_pack(shape: Sequence[int]) -> int:
    """XLA compiles equal kernels once, so several short packs compile faster than one long one."""
    elements = math.prod(shape)
    if not 0 < elements <= PACKED_ELEMENTS:
        return 1
    return 32 if elements <= SHORT_ROW_ELEMENTS else 8


class Tuning(NamedTuple):
    # A packed parameter above this size is updated where it lies, by a kernel of its own.
    in_place_above: float = SHORT_ROW_ELEMENTS
    # Tensors whose last axis is shorter than this are flattened before they are stacked.
    joins_flat_below: float = 0
    # Whether a norm is summed in float64, where that is cheaper than a second, scaled sum.
    sums_wide: bool = False
    # Whether a product may take 16-bit operands and give float32.
    has_mixed_products: bool = True
    # With more operands than this, a kernel takes its conditions as the bits of one.
    most_operands: float = math.inf
    # Equal matrices are multiplied together, up to so many elements on each device.
    batched_elements: int = 2**25


_BY_HARDWARE = {
    # From 13 operands on, a TPU kernel streams its data through a window a tenth the size.
    "TPU": Tuning(most_operands=12),
    # XLA:GPU merges small in-place kernels into one launch, but not the slices of a stack.
    "CUDA": Tuning(in_place_above=0),
    # LLVM unrolls a concatenation of matrices with short rows, and takes seconds for each.
    "CPU": Tuning(joins_flat_below=math.inf, sums_wide=True, has_mixed_products=False),
}


def current() -> Tuning:
    tuning = _BY_HARDWARE.get(xla_runtime.hardware(), Tuning())
    if config.torch_release() == (2, 5):  # Its XLA:CPU is slow to run a flat concatenation.
        tuning = tuning._replace(joins_flat_below=min(tuning.joins_flat_below, 64))
    if xla_runtime.narrows_float32():  # XLA_USE_BF16 narrows float64 too.
        tuning = tuning._replace(sums_wide=False)
    # Shardy does not take the shardings with which stacks are dealt out.
    return (
        tuning._replace(batched_elements=0)
        if spmd.is_on() and config.converts_to_shardy()
        else tuning
    )
