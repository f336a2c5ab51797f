"""The advice that goes with each kind of finding."""

import shlex
import sys

from xla_optim import config
from xla_optim.libraries.table import match_of
from xla_optim.optimizer import Optimizer
from xla_optim.source_files import display_path
from xla_optim.swap import constructors
from xla_optim.tools.profiler.ledger import Transfer

# The words that follow `python`, while `xla-optim profile` runs a program.
program: list[str] = []
_LONGEST_PROGRAM = 60

_SHIM = (
    "set TORCH_DISABLE_FUNCTIONALIZATION_META_REF=1 and import xla_optim, or run it under "
    "xla_optim.skip_meta_reference()"
)
TO_KEEP_OPTIMIZER = " To keep this optimizer, "
LIVE_GRADIENTS = "Call optimizer.zero_grad() after optimizer.step() and before the sync."
_PURPOSES = {
    "logging": "Log less often: raise logging_steps in the TrainingArguments, to 100 or more.",
    "evaluation": "Evaluate less often: raise eval_steps in the TrainingArguments.",
    "checkpoint": "Save less often: raise save_steps in the TrainingArguments.",
    "reduction": "Reduce on the device with xm.all_reduce, or call xm.mesh_reduce less often.",
    "library": (
        "A library makes this read. Turn off the feature that leads there, or use it less often."
    ),
}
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
    "constant": (
        "Pass the number as a tensor on the device, or keep it fixed. For the bounds of a slice, "
        "use a mask, or slice on the CPU before the upload."
    ),
    "branch": (
        "Run the same ops in every step, and choose between results with torch.where. A graph "
        "that serves only logging or evaluation compiles once, and needs no change."
    ),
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


def _command(*flags: str) -> str:
    """The command that runs this user's program under `xla-optim run`."""
    if constructors.is_active() and (options := config.run_options()):
        flags += ("--option", options)
    script, *arguments = sys.argv or [""]
    is_script = script.endswith(".py") and not script.endswith("__main__.py")
    words = program or ([display_path(script), *arguments] if is_script else ["SCRIPT"])
    if len(shlex.join(words)) > _LONGEST_PROGRAM:
        words = [*words[: 1 + (words[0] == "-m")], "..."]
    return f"`xla-optim run {shlex.join([*flags, *words])}`"


def run_would_swap(optimizer: type) -> bool:
    """False under `xla-optim run` itself, which has then had a reason to keep the class."""
    return bool(match_of(optimizer)) and not constructors.is_active()


def for_capture(steps: int) -> str:
    return (
        f"Run {_command('--capture')}, or call xla_optim.capture(model) once, so that they are "
        f"traced only the first time. Recording them pays after about {steps:,} steps."
    )


def for_uncaptured_model() -> str:
    if config.capture():
        return "Call xla_optim.capture on it, if its shapes do not keep changing."
    return f"Call xla_optim.capture on it too, or run {_command('--capture')}."


def for_in_place(*, has_shim: bool) -> str:
    average = (
        "If this is a moving average of the weights, ema_decay= on an xla_optim optimizer keeps "
        "one inside the update."
    )
    if has_shim:
        return f"Write these ops out of place, or run them less often. {average}"
    return f"Turn the shim on: {_SHIM}. {average}"


def for_optimizer(optimizer: type) -> str:
    """What to do about any fault inside the `step()` of this class."""
    if issubclass(optimizer, Optimizer):
        return (
            "Check this optimizer's hooks and overrides, and that XLA_OPTIM_BACKEND is unset; "
            "otherwise please report it as a bug in xla_optim."
        )
    match = match_of(optimizer)
    if match is None:
        return (
            "Write the update as an xla_optim.Rule, which is traced once, and make "
            "decisions on values with xla_optim.ops.where."
        )
    if run_would_swap(optimizer):
        return f"Use xla_optim.{match.ours}, which {_command()} swaps in with no edit."
    return f"Use xla_optim.{match.ours}, or call xla_optim.convert(optimizer)."


def for_meta_references(optimizer: type, *, has_shim: bool) -> str:
    return for_optimizer(optimizer) + ("" if has_shim else f"{TO_KEEP_OPTIMIZER}{_SHIM}.")


def for_clipping(*, by_trainer: bool, optimizer_clips: bool) -> str:
    if by_trainer and constructors.is_active():
        return (
            "The Trainer traces this to log the norm, and these gradients are left to torch's "
            "function. xla_optim.clip_grad_norm_ needs plain float tensors on one device."
        )
    if by_trainer:
        return (
            "The Trainer traces this to log the norm, whatever its max_grad_norm. "
            f"Run {_command()}, which makes it one node."
        )
    if optimizer_clips:
        return "The optimizer clips already. Drop this call: optimizer.grad_norm has the norm."
    swapped = "" if constructors.is_active() else f" and which {_command()} swaps in"
    return (
        f"Call xla_optim.clip_grad_norm_, which traces as one node{swapped}. "
        "With an xla_optim optimizer, max_grad_norm= clips inside the update instead."
    )


def for_read(read: Transfer) -> str:
    if read.optimizer:
        return for_optimizer(read.optimizer)
    if read.purpose == "mask":
        return (
            f"Run {_command('--capture')}, or call xla_optim.capture(model) once: transformers "
            "leaves this read out of a captured model."
        )
    if read.purpose == "library" and read.name == "saving tensors":
        return _READS[read.name]
    return _PURPOSES.get(read.purpose) or _READS.get(read.name, _ANY_READ)


def for_fallback(shape_from_data: bool, optimizer: type | None) -> str:
    if optimizer:
        return for_optimizer(optimizer)
    if shape_from_data:
        return _FIXED_SHAPES
    return (
        "Build it from ops that torch_xla lowers (torch.where for choices), or run it less often."
    )


def for_recompile(reason: str, optimizer: type | None) -> str:
    return for_optimizer(optimizer) if optimizer else _RECOMPILES[reason]


def for_repeated_compiles(optimizer: type) -> str:
    advice = "Look for shapes, Python numbers or branches that vary between steps."
    if issubclass(optimizer, Optimizer):
        return advice
    return f"{advice} If they are in the optimizer: {for_optimizer(optimizer)}"
