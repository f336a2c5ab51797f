"""Reports the lines that capture has left to be traced on every call."""

import sys
from collections.abc import Collection
from typing import Any

from xla_optim.tools.profiler import remedies
from xla_optim.tools.profiler.report import Finding
from xla_optim.tools.profiler.sites import display_path


def known_lines() -> dict[Any, Any]:
    """Each line with its obstacle, in the whole process."""
    # Importing it would bring in Dynamo, which takes a second.
    frames = sys.modules.get("xla_optim.capturing.frames")
    return dict(frames.compiler(strict=False).reporter.reported) if frames else {}


def uncaptured(earlier: Collection[Any], *, replayed: bool) -> list[Finding]:
    """Capture meets an obstacle once, so `earlier` ones count if the profile `replayed` a node."""
    findings = []
    for line, obstacle in known_lines().items():
        if line in earlier and not replayed:
            continue
        message = f"traced on every call: {obstacle.cause}"
        if line in earlier:
            message += " (met before this profile began)"
        caller, origin, remedy = line, None, obstacle.remedy
        if not line.is_users():
            caller = next((x for x in reversed(obstacle.stack) if x.is_users()), line)
            origin = None if caller is line else f"{display_path(line.file)}:{line.number}"
            remedy = remedies.LIBRARY_OBSTACLE
        findings.append(
            Finding("uncaptured", message, remedy, 1, (), caller.file, caller.number, origin)
        )
    return findings
