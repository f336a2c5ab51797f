"""Drop-in PyTorch optimizers that trace in milliseconds on XLA."""

from xla_optim import config, shim
from xla_optim.shim import skip_meta_reference

__all__ = ["skip_meta_reference"]

config.check_environment()
shim.apply_environment()
