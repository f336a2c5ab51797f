"""Drop-in PyTorch optimizers that trace in milliseconds on XLA."""

import importlib
from typing import TYPE_CHECKING, Any

from xla_optim import config, ops, shim
from xla_optim.clipping import clip_grad_norm_
from xla_optim.combination import combine
from xla_optim.conversion import convert
from xla_optim.ir.graph import Value
from xla_optim.muon_split import muon_with_adamw
from xla_optim.optimizer import Optimizer
from xla_optim.optimizers.adadelta import Adadelta
from xla_optim.optimizers.adafactor import Adafactor
from xla_optim.optimizers.adagrad import Adagrad
from xla_optim.optimizers.adam import Adam, AdamW
from xla_optim.optimizers.adamax import Adamax
from xla_optim.optimizers.ademamix import AdEMAMix
from xla_optim.optimizers.asgd import ASGD
from xla_optim.optimizers.lamb import LAMB
from xla_optim.optimizers.lion import Lion
from xla_optim.optimizers.muon import Muon
from xla_optim.optimizers.nadam import NAdam
from xla_optim.optimizers.normuon import NorMuon
from xla_optim.optimizers.prodigy import Prodigy
from xla_optim.optimizers.radam import RAdam
from xla_optim.optimizers.rmsprop import RMSprop
from xla_optim.optimizers.rprop import Rprop
from xla_optim.optimizers.schedule_free import AdamWScheduleFree
from xla_optim.optimizers.sgd import SGD
from xla_optim.optimizers.transformers_adafactor import TransformersAdafactor
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.shim import skip_meta_reference
from xla_optim.swap import forced
from xla_optim.swap.activation import swap_optimizers

if TYPE_CHECKING:
    from xla_optim.capturing.entry import capture
    from xla_optim.tools.profiler import profile, watch

__version__ = "0.4.0"
__all__ = [
    "ASGD",
    "LAMB",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Hyper",
    "Lion",
    "Muon",
    "NAdam",
    "NewState",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "State",
    "TransformersAdafactor",
    "Value",
    "capture",
    "clip_grad_norm_",
    "combine",
    "convert",
    "muon_with_adamw",
    "ops",
    "profile",
    "skip_meta_reference",
    "swap_optimizers",
    "watch",
]

config.check_environment()
forced.parse([config.run_options()])
shim.apply_environment()
if config.capture():  # A launcher's workers are not started by `xla-optim run`.
    swap_optimizers()
if config.watch():
    importlib.import_module("xla_optim.tools.profiler").watch_every_optimizer()


def __getattr__(name: str) -> Any:
    """The profiler and `capture`, which needs Dynamo, are imported on first use."""
    homes = {"profile": "tools.profiler", "watch": "tools.profiler", "capture": "capturing.entry"}
    if name not in homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"xla_optim.{homes[name]}"), name)
