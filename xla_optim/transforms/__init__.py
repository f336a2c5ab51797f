"""The features that every optimizer has. Each is a transform: one file that wraps any rule."""

from xla_optim.transforms.average import Average
from xla_optim.transforms.base import Transform
from xla_optim.transforms.clip import Clip
from xla_optim.transforms.master_weights import MasterWeights
from xla_optim.transforms.maximize import Maximize
from xla_optim.transforms.noise import Noise
from xla_optim.transforms.rounding import Rounding
from xla_optim.transforms.skip import Skip
from xla_optim.transforms.storage import Storage
from xla_optim.transforms.unscale import Unscale

# The gradient passes through them in this order, and then reaches the rule.
TRANSFORMS: tuple[type[Transform], ...] = (
    Skip,
    Unscale,
    Clip,
    Maximize,
    Average,
    Noise,
    Rounding,
    MasterWeights,
    Storage,
)
