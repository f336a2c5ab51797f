"""Tells the user, once for each line, what cannot be recorded and what to do about it."""

import enum
import os
import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import fx

from xla_optim.source_files import PACKAGE, TORCH, Owner, display_path, owner_of

_NEVER_BLAMED = (PACKAGE, TORCH)
_IN_A_LIBRARY = (
    "That is in {}, so it needs no change of yours. The code around it is still recorded."
)
_MOVE_IT_OUT = "Move that code out of the captured call, or capture the modules around it."
_NARROW_IT = "Capture only the modules that this does not concern."


class Line(NamedTuple):
    file: str
    number: int

    def is_users(self) -> bool:
        is_generated = self.file.startswith("<eval_with_key")
        return (owner_of(self.file) is Owner.USER and not is_generated) or self.file == "<string>"


class Reason(enum.Enum):
    """Why some code cannot be recorded, and the remedy. A detail goes into the braces."""

    READ = (
        "it needs the value of a tensor",
        "Decide with torch.where, or return the tensor and read it after the call.",
    )
    NOT_ALLOWED = ("capture leaves {} to Python", _MOVE_IT_OUT)
    BEYOND_DYNAMO = ("Dynamo cannot follow it ({})", _MOVE_IT_OUT)
    IMPURE_FUNCTION = (
        "its autograd Function is not known to be pure ({})",
        "Pass it only tensors and constants, use no other state, and keep tensors with "
        "save_for_backward.",
    )
    IMPURE_BLOCK = (
        "its checkpointed block is not known to be pure ({})",
        "Move that out of the block, or do not checkpoint this one.",
    )
    KEEPS_CHANGING = (
        "a Python value that it reads keeps changing (last seen: {})",
        "Count and append outside the captured call, and keep changing numbers in tensors.",
    )
    TOO_MANY_VARIANTS = ("it has been recorded in {} variants", "Pad the inputs to fewer shapes.")
    OFF_DEVICE = (
        "it uses a tensor that is not on the XLA device",
        "Make that tensor on the device, or move it there before the call.",
    )
    CUSTOM_OP = (
        "it calls a custom or collective op, which may have effects of its own",
        "Call it outside the captured code.",
    )
    DYNAMIC_SHAPE = ("it has a dynamic shape", "Leave out torch._dynamo.mark_dynamic.")
    CPU_FALLBACK = (
        "the op, or its gradient, needs the CPU or reads a value from the device",
        "Build it from ops that torch_xla lowers.",
    )
    HANDLED_ERROR = (
        "an op inside a try block runs on the CPU, where it may raise",
        "Build it from ops that torch_xla lowers.",
    )
    RANDOM_GRADIENT = ("its gradient draws random numbers", "Draw them in the forward pass.")
    INTERCEPTED = (
        "a dispatch or function mode, a function transform, anomaly detection or a hook on saved "
        "tensors is active",
        "Leave it off for ordinary training steps.",
    )
    SHARED_INPUTS = (
        "it changes a tensor in place whose memory another of its inputs shares",
        "Clone one of the two.",
    )
    SECOND_DERIVATIVE = ("its backward pass is asked for a graph (create_graph=True)", _NARROW_IT)
    OBSERVED_GRADIENT = (
        "the gradient of a tensor inside it is hooked, retained or asked for",
        _NARROW_IT,
    )
    UNUSUAL_GRADIENT = ("its backward pass is given batched or other unusual gradients", _NARROW_IT)
    OTHER_SURROUNDINGS = ("its thread has dispatch keys that a recording lacks", _NARROW_IT)
    NARROWED_TYPES = (
        "a tensor has another type on the device than its dtype says",
        "Unset XLA_USE_BF16, XLA_DOWNCAST_BF16 and XLA_USE_32BIT_LONG, and cast the model instead.",
    )
    NO_PLACEHOLDERS = (
        "under SPMD this torch_xla would upload every activation to every device to record it",
        "Use torch_xla 2.7 or later.",
    )
    UNACCOUNTED = ("its recording {}", _NARROW_IT)
    SURVIVOR = ("something keeps a tensor of its recording", _NARROW_IT)
    FAILED = ("recording it failed with {}", _NARROW_IT)


class Obstacle(NamedTuple):
    reason: Reason
    detail: str = ""
    stack: Sequence[Line] = ()  # With the innermost line last.

    def at(self, node: fx.Node) -> "Obstacle":
        return self._replace(stack=stack_of(node))


def stack_of(node: fx.Node) -> list[Line]:
    found = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    return [Line(file, int(number)) for file, number in found]


class Refused(Exception):
    """A recording has failed one of its own checks."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        self.obstacle = Obstacle(reason, detail)


def of_error(error: Exception) -> Obstacle:
    if isinstance(error, Refused):
        return error.obstacle
    return Obstacle(Reason.FAILED, f"{type(error).__name__}: {error}".partition("\n")[0])


class Report(NamedTuple):
    """What the user was told."""

    reason: Reason
    cause: str
    remedy: str
    caller: Line  # The user's line that leads to the obstacle.


def lines_of(stack: Sequence[traceback.FrameSummary]) -> list[Line]:
    return [Line(frame.filename, frame.lineno or 0) for frame in stack]


Reporter = Callable[[Obstacle], None]
reported: dict[Line, Report] = {}


def report(obstacle: Obstacle, *, strict: bool) -> None:
    stack = [*lines_of(traceback.extract_stack()), *obstacle.stack]
    lines = [x for x in stack if x.is_users() or _library_of(x)] or stack
    line = caller = lines[-1]
    cause, remedy = obstacle.reason.value
    cause, place = cause.format(obstacle.detail), f"{line.file}:{line.number}"
    if library := _library_of(line):
        caller, remedy = (
            next(filter(Line.is_users, reversed(lines)), line),
            _IN_A_LIBRARY.format(library),
        )
        if caller != line:
            place += f", called from {caller.file}:{caller.number}"
    if strict:
        raise RuntimeError(f"xla_optim.capture cannot record {place}: {cause}. {remedy}")
    if line in reported:
        return
    # The profiler lists them all. Dynamo meets one cause again in each call that leads to it.
    is_told = any(x in reported for x in lines) or (
        library and library in map(_library_of, reported)
    )
    reported[line] = Report(obstacle.reason, cause, remedy, caller)
    if not is_told:
        message = f"xla_optim.capture traces {place} on every call: {cause}. {remedy}"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)


def _library_of(line: Line) -> str | None:
    """The installed package that holds the line, unless that only passes calls on."""
    is_installed = owner_of(line.file) in (Owner.LIBRARY, Owner.FRAMEWORK) and not line.is_users()
    if not is_installed or line.file.startswith(_NEVER_BLAMED):
        return None
    return display_path(line.file).partition(os.sep)[0].removesuffix(".py")
