"""Chooses the back end for a batch, and says why."""

from xla_optim import config
from xla_optim.backends.batch import Batch
from xla_optim.backends.eager.foreach import ForeachBackend
from xla_optim.backends.eager.tensor import TensorBackend
from xla_optim.backends.fused import kernel
from xla_optim.backends.fused.aten import AtenBackend
from xla_optim.backends.platforms import platform_of
from xla_optim.backends.protocol import Backend
from xla_optim.backends.xla.runner import XlaBackend
from xla_optim.compat.tensors import has_own_kernel, private_use_name

BACKENDS: dict[str, Backend] = {
    kind.name: kind()
    for kind in (XlaBackend, AtenBackend, kernel.KernelBackend, ForeachBackend, TensorBackend)
}
_NO_TRIAL = "a generated kernel cannot take its trial while a CUDA graph is being recorded"


def choose(batch: Batch, *, compiling: bool) -> tuple[str, str]:
    """A back end's name, and the reason."""
    backend, reason = _preferred(batch, compiling)
    if backend not in ("aten", "kernel"):
        return backend, reason
    # These obstacles only cost speed, so they do not raise even under `fused=True`.
    stored_as = batch.program.stored_as
    slower = "foreach" if batch.device.type in kernel.LAUNCHERS else "tensor"
    if not batch.traits.state_follows:
        return slower, "the state is laid out unlike its parameter"
    if any(x.to_real() is not stored_as(key) for key, x in batch.state_dtypes.items()):
        return slower, "the state has another dtype than the options ask for"
    if backend == "kernel" and (problem := kernel.build(batch)):
        return "foreach" if _obstacle("aten", batch) else "aten", problem
    return backend, reason


def for_state_alone(batch: Batch) -> str:
    """The back end that lays out state outside a step. Nothing is built or refused yet."""
    is_eager = batch.program.options.get("differentiable") or config.backend() not in (None, "xla")
    return "tensor" if is_eager or _obstacle("xla", batch) else "xla"


def _preferred(batch: Batch, compiling: bool) -> tuple[str, str]:
    options, device, traits = batch.program.options, batch.device.type, batch.traits
    if options.get("differentiable"):
        return "tensor", "differentiable=True"
    if forced := config.backend():
        if problem := _obstacle(forced, batch):
            raise RuntimeError(f"XLA_OPTIM_BACKEND={forced} cannot run this parameter: {problem}")
        return forced, f"XLA_OPTIM_BACKEND={forced}"
    if not _obstacle("xla", batch):
        return "xla", "the parameters are on an XLA device"
    if compiling and not traits.sparse:
        return "tensor", "step() runs under torch.compile"
    if options.get("fused"):
        return _fused(batch)
    if problem := _obstacle("foreach", batch):
        return "tensor", problem
    if options.get("foreach"):
        return "foreach", "foreach=True"
    for flag in ("foreach", "fused"):
        if options.get(flag) is not None:
            return "tensor", f"{flag}=False"

    has_aten = not _obstacle("aten", batch)
    if has_aten and device == private_use_name():
        return "aten", f"{device} has ATen's fused kernel for this rule"
    if device == private_use_name() and has_own_kernel("_foreach_add_.List", batch.device):
        return "foreach", f"{device} has registered torch's _foreach_ ops"
    if device not in ("cpu", "cuda"):
        return "tensor", f"plain torch ops are the safe choice on {device}"
    if has_aten and _fastest_first(batch)[0] == "aten":
        return "aten", "ATen has a fused kernel for this rule"
    is_recorded = platform_of(batch.device).is_capturing(batch.device)
    if problem := _NO_TRIAL if is_recorded else _obstacle("kernel", batch):
        return "aten" if has_aten else "foreach", problem
    return "kernel", "a generated kernel runs the whole rule"


def _fastest_first(batch: Batch) -> tuple[str, str]:
    """ATen's kernels lose when they need extra passes to measure and scale gradients.

    They also lose for a rule as light as SGD, where their overhead for each tensor shows.
    """
    program = batch.program
    is_scaled = program.outline and program.outline.multiplier
    is_slower = program.measures or is_scaled or not program.scalars
    return ("kernel", "aten") if is_slower else ("aten", "kernel")


def _fused(batch: Batch) -> tuple[str, str]:
    problems = []
    is_recorded = platform_of(batch.device).is_capturing(batch.device)
    for backend in ("aten", "kernel") if is_recorded else _fastest_first(batch):
        if not (problem := _obstacle(backend, batch)):
            return backend, "fused=True"
        problems.append(problem)
    # torch accepts these, and transformers passes the flag by default.
    if not batch.traits.plain and not batch.traits.sparse:
        return "tensor", "fused=True cannot apply to a tensor subclass"
    causes = ", and ".join(dict.fromkeys(problems))
    if kernel.NO_TRITON in problems:
        return "foreach", f"fused=True cannot apply: {causes}"
    if batch.device.type not in kernel.LAUNCHERS:
        return "tensor", f"fused=True cannot apply: {causes}"
    raise RuntimeError(f"fused=True, but there is no fused path: {causes}. Leave `fused` unset.")


def _obstacle(backend: str, batch: Batch) -> str | None:
    return BACKENDS[backend].obstacle(batch)
