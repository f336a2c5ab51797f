"""Chooses the back end for a parameter, and says why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import config
from xla_optim.backends import aten, kernel
from xla_optim.backends.fused import walk_together
from xla_optim.batch import Batch
from xla_optim.tensors import is_plain, is_xla
from xla_optim.tracing.program import Program


class Traits(NamedTuple):
    """What the choice needs to know about a parameter and its gradient."""

    device: torch.device
    dtype: torch.dtype
    plain: bool
    sparse: bool
    dense: bool
    state_follows: bool  # Whether the state lies in memory as the parameter does.

    @classmethod
    def of(cls, param: Tensor, grad: Tensor | None, entries: Sequence[Any]) -> "Traits":
        state = [entry for entry in entries if entry is not None]
        plain = all(is_plain(x) for x in (param, grad, *state) if x is not None)
        sparse = grad is not None and grad.layout is not torch.strided
        dense = not (sparse or is_xla(param)) and (not plain or walk_together(param, grad, ()))
        follows = not (plain and dense) or walk_together(param, None, state)
        return cls(param.device, param.dtype, plain, sparse, dense, follows)


def choose(batch: Batch, traits: Traits, *, compiling: bool) -> tuple[str, str]:
    """A back end's name, and the reason."""
    backend, reason = _preferred(batch.program, traits, compiling)
    if backend not in ("aten", "kernel"):
        return backend, reason
    # What only costs speed never stops a run, whatever the flags say.
    storage = batch.program.precision.storage
    if not traits.state_follows:
        return "foreach", "the state is laid out unlike its parameter"
    if any(dtype.to_real() is not storage(key) for key, dtype in batch.state_dtypes.items()):
        return "foreach", "the state has another dtype than the options ask for"
    if backend == "kernel" and (problem := kernel.build_problem(batch.program, traits.device)):
        can_use_aten = not _obstacle("aten", batch.program, traits)
        return "aten" if can_use_aten else "foreach", problem
    return backend, reason


def _preferred(program: Program, traits: Traits, compiling: bool) -> tuple[str, str]:
    options, device = program.options, traits.device.type
    if options.get("differentiable"):
        return "tensor", "differentiable=True"
    if forced := config.backend():
        if problem := _obstacle(forced, program, traits):
            raise RuntimeError(f"XLA_OPTIM_BACKEND={forced} cannot run this parameter: {problem}")
        return forced, f"XLA_OPTIM_BACKEND={forced}"
    if device == "xla" and traits.plain:
        return "xla", "the parameters are on an XLA device"
    if compiling and not traits.sparse:
        return "tensor", "step() runs under torch.compile"
    if options.get("fused"):
        return _fused(program, traits)
    if traits.sparse:
        return "tensor", "the gradients are sparse"
    if not traits.plain:
        return "tensor", "the parameters are a tensor subclass"
    if options.get("foreach"):
        return "foreach", "foreach=True"
    for flag in ("foreach", "fused"):
        if options.get(flag) is not None:
            return "tensor", f"{flag}=False"
    if device not in ("cpu", "cuda"):
        return "tensor", f"plain torch ops are the safe choice on {device}"

    has_aten = not _obstacle("aten", program, traits)
    # ATen's kernels need an extra pass to scale gradients.
    if has_aten and (device == "cuda" or program.multiplier is None):
        return "aten", "ATen has a fused kernel for this rule"
    if device == "cuda":
        return "foreach", "generated CUDA kernels are untested on a GPU, so need fused=True"
    if problem := _obstacle("kernel", program, traits):
        return "aten" if has_aten else "foreach", problem
    return "kernel", "the rule is element-wise"


def _fused(program: Program, traits: Traits) -> tuple[str, str]:
    problems = []
    for backend in ("aten", "kernel"):
        if not (problem := _obstacle(backend, program, traits)):
            return backend, "fused=True"
        problems.append(problem)
    if not traits.plain and program.elementwise and not traits.sparse:
        # torch accepts this, and transformers passes it by default.
        return "tensor", "fused=True cannot apply to a tensor subclass"
    if traits.device.type == "meta":
        return "tensor", "fused=True cannot apply to tensors without data"
    causes = ", and ".join(dict.fromkeys(problems))
    raise RuntimeError(f"fused=True, but there is no fused path: {causes}. Leave `fused` unset.")


def _obstacle(backend: str, program: Program, traits: Traits) -> str | None:
    if backend == "tensor":
        return None
    if traits.sparse:
        return "the gradients are sparse"
    if not traits.plain:
        return "the parameters are a tensor subclass"
    if backend == "foreach":
        return None
    if backend == "xla":
        return None if traits.device.type == "xla" else f"it is on {traits.device}"
    if traits.device.type == "xla":
        return "it is on an XLA device"
    if not traits.dense:
        return "a parameter is strided, or laid out unlike its gradient"
    if backend == "aten":
        return aten.obstacle(program, traits.device, traits.dtype)
    return kernel.obstacle(program, traits.device)
