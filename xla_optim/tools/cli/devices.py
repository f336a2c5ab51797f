"""Finds the devices at hand, and says in plain words what they are."""

import torch

from xla_optim.compat.tensors import private_use_name

NO_ACCELERATOR = (
    "No TPU or GPU was used. On a TPU VM, install xla-optim with its `tpu` extra and set "
    "PJRT_DEVICE=TPU."
)


def describe_xla(hardware: str) -> str:
    kind = {"CPU": "the CPU", "TPU": "a TPU", "CUDA": "a GPU"}.get(hardware, "an accelerator")
    return f"{kind} (XLA:{hardware})"


def outside_xla() -> dict[torch.device, str]:
    """Each device, with its description."""
    found = {torch.device("cpu"): "the CPU"}
    if torch.cuda.is_available():
        found[torch.device("cuda")] = f"a GPU ({torch.cuda.get_device_name()})"
    name = private_use_name()
    if getattr(getattr(torch, name, None), "is_available", bool)():
        found[torch.device(name)] = f"the {name} device (PrivateUse1)"
    return found
