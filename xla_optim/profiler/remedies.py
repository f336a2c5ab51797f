"""The advice that goes with each kind of finding."""

import xla_optim
from xla_optim.conversion import equivalent

_SHIM = (
    "set TORCH_DISABLE_FUNCTIONALIZATION_META_REF=1 and import xla_optim, or run it under "
    "xla_optim.skip_meta_reference()"
)
KEEPING = " To keep this optimizer, "
IN_PLACE = (
    f"Turn the shim on: {_SHIM}. If this is a moving average of the weights, ema_decay= on an "
    "xla_optim optimizer keeps one inside the update."
)
LIVE_GRADIENTS = "Call optimizer.zero_grad() after optimizer.step() and before the sync."
CAPTURE = "Call xla_optim.capture(model) once, so that they are traced only the first time."
_READS = {
    "if tensor:": (
        "Compute both sides and choose with torch.where. To clip gradients or skip a bad step, "
        "pass max_grad_norm= or skip_nonfinite=True to an xla_optim optimizer."
    ),
    "saving tensors": "Save less often, and right after a sync.",
}
_ANY_READ = (
    "Keep the value on the device, and choose with torch.where. If it is only logged, read it "
    "every few hundred steps and after the sync, as xm.add_step_closure does."
)
_FIXED_SHAPES = "Keep shapes fixed: mask with torch.where instead of selecting elements."
_RECOMPILES = {
    "no sync": "Call torch_xla.sync() after optimizer.step().",
    "data shape": _FIXED_SHAPES,
    "shape": "Pad inputs to a few fixed sizes, and drop or pad a short last batch.",
    "constant": "Pass the number as a tensor on the device, or keep it fixed.",
    "branch": "Run the same ops in every step, and choose between results with torch.where.",
    "new read": "Read values after the sync, as xm.add_step_closure does.",
    "unknown": (
        "Look for shapes, Python numbers or branches that vary between steps. If the graph only "
        "takes a few steps to settle, lengthen the warm-up."
    ),
}


def qualified_name(optimizer: type) -> str:
    """The name under which users know an optimizer class."""
    for package in ("torch.optim", "torch_xla.amp.syncfree", "xla_optim"):
        if f"{optimizer.__module__}.".startswith(f"{package}."):
            return f"{package}.{optimizer.__name__}"
    return optimizer.__name__


def for_optimizer(optimizer: type) -> str:
    """What to do about any fault inside the `step()` of this class."""
    if issubclass(optimizer, xla_optim.Optimizer):
        return (
            "Check this optimizer's hooks and overrides, and that XLA_OPTIM_BACKEND is unset; "
            "otherwise please report it as a bug in xla_optim."
        )
    ours = equivalent(optimizer)
    if ours is None:
        return (
            "Write the update as an xla_optim.Rule, which is traced once, and make "
            "decisions on values with xla_optim.ops.where."
        )
    return f"Use xla_optim.{ours.__name__}, or call xla_optim.convert(optimizer)." + (
        "" if ours is xla_optim.AdamWScheduleFree else " `xla-optim run` does that for a script."
    )


def for_meta_references(optimizer: type) -> str:
    return f"{for_optimizer(optimizer)}{KEEPING}{_SHIM}."


def for_clipping(*, by_trainer: bool, optimizer_clips: bool) -> str:
    if by_trainer:
        return (
            "The Trainer traces this to log the norm, whatever its max_grad_norm. The shim, which "
            "`xla-optim run` turns on, makes it cheaper."
        )
    if optimizer_clips:
        return "The optimizer clips already. Drop this call: optimizer.grad_norm has the norm."
    return (
        "Pass max_grad_norm= to an xla_optim optimizer and drop this call: it then clips inside "
        "the one traced update."
    )


def for_read(spelling: str, optimizer: type | None) -> str:
    return for_optimizer(optimizer) if optimizer else _READS.get(spelling, _ANY_READ)


def for_fallback(shape_from_data: bool, optimizer: type | None) -> str:
    if optimizer:
        return for_optimizer(optimizer)
    if shape_from_data:
        return _FIXED_SHAPES
    return (
        "Build it from ops that torch_xla lowers (torch.where for choices), or run it less often."
    )


def for_recompile(reason: str, optimizer: type | None) -> str:
    if reason == "hyperparameter" and optimizer and issubclass(optimizer, xla_optim.Optimizer):
        return _RECOMPILES["unknown"]
    return for_optimizer(optimizer) if optimizer else _RECOMPILES[reason]


def for_repeated_compiles(optimizer: type) -> str:
    advice = "Look for shapes, Python numbers or branches that vary between steps."
    if issubclass(optimizer, xla_optim.Optimizer):
        return advice
    return f"{advice} If they are in the optimizer: {for_optimizer(optimizer)}"
