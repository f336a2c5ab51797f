"""Tells the user, once for each line, what cannot be recorded and what to do about it."""

import os
import re
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_PACKAGE + "capturing", _PACKAGE + "compat", _TORCH, "<frozen", "<eval_with_key")
_INSTALLED = f"-packages{os.sep}"


class Line(NamedTuple):
    file: str
    number: int

    def is_users(self) -> bool:
        is_standard = self.file.startswith(sysconfig.get_path("stdlib"))
        return not (is_standard or _INSTALLED in self.file or self.file.startswith(_PLUMBING))


class Obstacle(NamedTuple):
    cause: str
    remedy: str
    stack: Sequence[Line] = ()  # With the innermost line last.

    def at(self, node: fx.Node) -> "Obstacle":
        found = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
        return self._replace(stack=[Line(file, int(number)) for file, number in found])


def lines_of(stack: Sequence[traceback.FrameSummary]) -> list[Line]:
    return [Line(frame.filename, frame.lineno or 0) for frame in stack]


class Reporter:
    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self.reported: dict[Line, Obstacle] = {}

    def report(self, obstacle: Obstacle) -> None:
        stack = [*lines_of(traceback.extract_stack()), *obstacle.stack]
        lines = [line for line in stack if not line.file.startswith(_PLUMBING)] or stack
        line = lines[-1]
        if line in self.reported:
            return
        place, remedy = f"{line.file}:{line.number}", obstacle.remedy
        if not line.is_users():
            caller = next((x for x in reversed(lines) if x.is_users()), line)
            place += f", called from {caller.file}:{caller.number}"
            remedy = (
                "That line is in a library. Turn off the feature that leads there, or capture "
                "only the submodules that do not reach it."
            )
        if self._strict:
            raise RuntimeError(
                f"xla_optim.capture cannot record {place}: {obstacle.cause}. {remedy}"
            )
        self.reported[line] = obstacle
        message = f"xla_optim.capture traces {place} on every call: {obstacle.cause}. {remedy}"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)
