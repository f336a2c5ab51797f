"""Lets accelerate save and load its state on XLA."""

import functools
import operator
from types import ModuleType

from torch import Tensor

from xla_optim import patches
from xla_optim.compat.tensors import is_xla


def mend_loader(module: ModuleType) -> None:
    wrapper = vars(module).get("MpDeviceLoaderWrapper")  # It exists only beside torch_xla.
    for name in ("dataset", "get_sampler", "set_sampler") if wrapper else ():
        if not hasattr(wrapper, name):
            forwarded = property(operator.attrgetter(f"dataloader.{name}"))
            patches.apply(patches.Patch.ACCELERATE_STATE, wrapper, name, forwarded)


@functools.cache
def mend_safetensors(module: ModuleType) -> None:
    """An XLA tensor has no address. safetensors takes 0 for memory that nothing shares."""
    if original := vars(module).get("storage_ptr"):

        def storage_ptr(tensor: Tensor) -> object:
            return 0 if is_xla(tensor) else original(tensor)

        patches.apply(patches.Patch.ACCELERATE_STATE, module, "storage_ptr", storage_ptr)
