"""The features. Each is a transform: one file that wraps any rule."""

from xla_optim.transforms.average import Average
from xla_optim.transforms.base import Transform
from xla_optim.transforms.clip import Clip
from xla_optim.transforms.maximize import Maximize
from xla_optim.transforms.precision import Precision
from xla_optim.transforms.rounding import Rounding
from xla_optim.transforms.skip import Skip
from xla_optim.transforms.unscale import Unscale

# The outermost first.
TRANSFORMS: tuple[type[Transform], ...] = (
    Skip,
    Unscale,
    Clip,
    Maximize,
    Average,
    Rounding,
    Precision,
)
