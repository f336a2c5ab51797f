"""Tells the user, once for each line, what cannot be recorded and what to do about it."""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import fx

from xla_optim.source_files import PACKAGE, TORCH, Owner, owner_of

_NEVER_BLAMED = (PACKAGE + "capturing", PACKAGE + "compat", TORCH, "<frozen", "<eval_with_key")
_IN_A_LIBRARY = (
    "That line is in a library. Turn off the feature that leads there, or capture only the "
    "submodules that do not reach it."
)


class Line(NamedTuple):
    file: str
    number: int

    def is_users(self) -> bool:
        return owner_of(self.file) is Owner.USER or self.file == "<string>"


class Obstacle(NamedTuple):
    """Why some code cannot be recorded."""

    cause: str
    remedy: str
    stack: Sequence[Line] = ()  # With the innermost line last.

    def at(self, node: fx.Node) -> "Obstacle":
        found = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
        return self._replace(stack=[Line(file, int(number)) for file, number in found])


def lines_of(stack: Sequence[traceback.FrameSummary]) -> list[Line]:
    return [Line(frame.filename, frame.lineno or 0) for frame in stack]


Reporter = Callable[[Obstacle], None]
# What has been warned of, by line. Each stack starts at the user's line that leads there.
reported: dict[Line, Obstacle] = {}


def report(obstacle: Obstacle, *, strict: bool) -> None:
    stack = [*lines_of(traceback.extract_stack()), *obstacle.stack]
    lines = [line for line in stack if not line.file.startswith(_NEVER_BLAMED)] or stack
    line = caller = lines[-1]
    cause, remedy, place = obstacle.cause, obstacle.remedy, f"{line.file}:{line.number}"
    if not line.is_users():
        caller, remedy = next(filter(Line.is_users, reversed(lines)), line), _IN_A_LIBRARY
        place += f", called from {caller.file}:{caller.number}"
    if strict:
        raise RuntimeError(f"xla_optim.capture cannot record {place}: {cause}. {remedy}")
    if line not in reported:
        reported[line] = Obstacle(cause, remedy, [caller, line])
        message = f"xla_optim.capture traces {place} on every call: {cause}. {remedy}"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)
