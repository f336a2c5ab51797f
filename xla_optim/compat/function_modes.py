"""Adds a mode to torch's stack of function modes, and removes it, outside any `with` block."""

import torch
from torch import overrides
from torch.utils import _device


def set_active(mode: overrides.TorchFunctionMode, active: bool) -> None:
    modes = active_modes()
    if active == (mode in modes):
        return
    for _ in modes:
        overrides._pop_mode()
    if active:
        # It goes under the program's modes, so that their pops never take it. Only the mode of
        # `torch.set_default_device` insists on being lower.
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(int(default_device in modes[:1]), mode)
    else:
        modes.remove(mode)
    for each in modes:
        overrides._push_mode(each)


def active_modes() -> list[overrides.TorchFunctionMode]:
    return list(overrides._get_current_function_mode_stack())


def sets_device(mode: object) -> bool:
    """Whether it is the mode of `torch.set_default_device` or `with torch.device(...)`."""
    return type(mode) is _device.DeviceContext
