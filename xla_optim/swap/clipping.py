"""Puts our gradient clipping in place of torch's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from xla_optim import clipping, patches

REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "clip_grad_norm_": clipping.clip,
    # accelerate, and so the Trainer, calls the two halves.
    "get_total_norm": clipping.total_norm,
    "clip_grads_with_norm_": clipping.clip_with_norm,
}


def swap() -> None:
    """Importing torch_xla undoes this, so call it again then."""
    for name, replacement in REPLACEMENTS.items():
        original: Any = getattr(torch.nn.utils, name, None)  # torch 2.5 lacks the halves.
        home = getattr(inspect.unwrap(original), "__module__", "")
        if home.startswith(("torch.", "torch_xla.")) and type(original) is not functools.partial:
            ours = functools.update_wrapper(functools.partial(replacement, original), original)
            patches.apply(patches.Patch.CLIPPING, torch.nn.utils, name, ours)
