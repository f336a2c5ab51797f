"""Turns the swaps on, in this process and in its children."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from xla_optim import config, shim
from xla_optim.compat import xla_runtime
from xla_optim.imports import after_import
from xla_optim.libraries.table import MATCHES
from xla_optim.swap import (
    accelerate,
    autocast,
    checkpointing,
    clipping,
    constructors,
    forced,
    startup,
    unswapped,
)


def swap_optimizers(*, capture: bool = False, options: Mapping[str, Any] | None = None) -> None:
    """From now on, constructing an optimizer that we match gives ours, here and in child processes.

    It also swaps torch's gradient clipping, makes torch's gradient checkpointing work on XLA, and
    turns the shim on. `xla-optim run` does this.

    Args:
        capture: Captures the models that training calls.
        options: Apply to every swapped optimizer, such as `{"rounding": "stochastic"}`.
    """
    if not isinstance(capture, bool):
        raise TypeError(f"capture must be True or False, not {capture!r}")
    export_settings(capture=capture, texts=forced.as_texts(options or {}))
    forced.OPTIONS.update(forced.parse([config.run_options()]))
    shim.apply_environment()
    unswapped.watch()
    for home in dict.fromkeys(match.home for match in MATCHES):
        after_import(home, functools.partial(_swap_classes, home))
    clipping.swap()
    if xla_runtime.installed_version():
        checkpointing.swap()
        after_import("accelerate.data_loader", accelerate.mend_loader)
        after_import("safetensors.torch", accelerate.mend_safetensors)
    after_import("torch_xla", _after_torch_xla)


def export_settings(*, capture: bool, texts: Sequence[str]) -> None:
    """Checks the options, which win over the environment's, and hands them to child processes."""
    chosen = forced.parse([config.run_options()]) | forced.parse(texts)
    joined = ",".join(forced.as_texts(chosen))
    forced.parse([joined])
    config.export_for_swap(Path(startup.__file__).parent, capture=capture, options=joined)


def _swap_classes(home: str, _: ModuleType) -> None:
    for match in MATCHES:
        if match.home == home and match.imported_class():
            constructors.swap(match)


def _after_torch_xla(_: ModuleType) -> None:
    clipping.swap()
    autocast.mend_attention()
    if config.capture():
        from xla_optim.swap import models  # Only now, since Dynamo is slow to import.

        models.capture_those_of_training()
