"""The optimizers: each is a constructor with torch's signature, and one rule."""

# ruff: noqa: F401

from collections.abc import Callable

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

# Every optimizer that is imported above.
BY_NAME: dict[str, Callable[..., Optimizer]] = {
    name: kind
    for name, kind in globals().items()
    if isinstance(kind, type) and Optimizer in kind.__mro__[1:]
}
