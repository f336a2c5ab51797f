"""Finds the line of the user's code, and of the library, that is running now."""

import sys
import traceback
from typing import Literal, NamedTuple

import torch

from xla_optim.source_files import Owner, display_path, owner_of

# Why code that the user cannot edit reads from the device. Empty for the user's own reads.
Purpose = Literal["", "logging", "evaluation", "checkpoint", "mask", "reduction", "library"]
_TRAINER_PURPOSES: dict[str, Purpose] = {
    "_save_checkpoint": "checkpoint",
    "evaluate": "evaluation",
    "_maybe_log_save_evaluate": "logging",
}
_MASK_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")


class Site(NamedTuple):
    """The user's line and, if the event happened in a library that it called, the line there."""

    file: str
    line: int
    origin: str | None = None

    def innermost(self) -> str:
        return self.origin or f"{display_path(self.file)}:{self.line}"


def current_site() -> Site | None:
    """The innermost line of the user's own code; failing that, of an installed package."""
    site: Site | None = None
    best = Owner.PLUMBING
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if owner_of(file) > best:
            site, best = Site(file, line, site.innermost() if site else None), owner_of(file)
        if best is Owner.USER:
            break
    return site


def is_called_from(module: str) -> bool:
    return any(x.f_globals.get("__name__") == module for x, _ in traceback.walk_stack(None))


def is_inside(function: str) -> bool:
    return any(x.f_code.co_name == function for x, _ in traceback.walk_stack(None))


def current_purpose() -> Purpose:
    """What the libraries between the user's innermost line and this call are doing."""
    purpose: Purpose = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code, module = frame.f_code, frame.f_globals.get("__name__")
        owner = owner_of(code.co_filename)
        if module == "transformers.trainer" and code.co_name in _TRAINER_PURPOSES:
            return _TRAINER_PURPOSES[code.co_name]
        # Capture is the remedy for these, and `run --capture` takes only training calls.
        if module in _MASK_MODULES and torch.is_grad_enabled():
            return "mask"
        if module == "torch_xla.core.xla_model" and code.co_name == "mesh_reduce":
            purpose = "reduction"
        elif owner == Owner.USER or module == "__main__":
            break
        elif owner == Owner.LIBRARY:
            purpose = purpose or "library"
    return purpose
