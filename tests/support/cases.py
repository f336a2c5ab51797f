"""The table of optimizers and options that most tests run through."""

from typing import NamedTuple

import pytest
import torch

import xla_optim

from support import references
from support.training import params_of

SHAPES = [(5, 3), (5, 3), (7,), (2, 3, 4), ()]
MATRICES = [(5, 3), (5, 3), (4, 6)]
WITH_PRODUCTS = ("Muon", "NorMuon")
NOT_ELEMENTWISE = ("Adafactor", "LAMB", "TransformersAdafactor", *WITH_PRODUCTS)


class Case(NamedTuple):
    name: str
    options: dict

    @property
    def multiplies(self):
        return self.name in WITH_PRODUCTS

    @property
    def shapes(self):
        return MATRICES if self.multiplies else SHAPES

    @property
    def elementwise(self):
        return self.name not in NOT_ELEMENTWISE

    @property
    def tolerance(self):
        """Muon iterates in bfloat16, so one different last bit shows in the third digit."""
        return {"rtol": 1e-5, "atol": 2e-4 if self.multiplies else 1e-6}

    def in_dtype(self, dtype):
        """Adafactor's default eps follows the dtype, and 16 bits are compared with float32."""
        if self.name == "Adafactor" and dtype.itemsize == 2:
            return Case(self.name, {**self.options, "eps": (1e-3, 1e-3)})
        return self

    def ours(self, params, **more):
        optimizer = getattr(xla_optim, self.name)(params, **{**self.options, **more})
        if self.name == "AdamWScheduleFree":
            optimizer.train()
        return optimizer

    def reference(self, params, **more):
        """None of our code. It clips the gradients in place, and never skips a step."""
        options = {**self.options, **more}
        limit = options.pop("max_grad_norm", None)
        options.pop("skip_nonfinite", None)
        kind = getattr(torch.optim, self.name, None) or getattr(references, self.name)
        if self.name == "Adam" and options.pop("decoupled_weight_decay", False):
            kind = torch.optim.AdamW  # torch 2.5's Adam lacks the option.
        optimizer = kind(params, **options)
        if limit is not None:
            optimizer.register_step_pre_hook(lambda x, *_: references.clip(params_of(x), limit))
        return optimizer

    def __str__(self):
        return "-".join([self.name, *self.options])


_TABLE = {
    "Adam": [
        {},
        {"weight_decay": 0.1, "amsgrad": True, "betas": (0.4, 0.9)},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True},
        {"lr": torch.tensor(2e-3), "betas": (0.0, 0.0), "eps": 1e-3},
    ],
    "AdamW": [{}, {"lr": 1e-2, "amsgrad": True, "maximize": True}],
    "SGD": [
        {"momentum": 0.9},
        {"lr": torch.tensor(2e-3)},
        {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1},
    ],
    "Adamax": [{}, {"weight_decay": 0.1, "maximize": True}],
    "NAdam": [
        {},
        {"weight_decay": 0.1, "momentum_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True},
    ],
    # The rectifier turns on at step 6.
    "RAdam": [
        {},
        {"weight_decay": 0.1, "betas": (0.9, 0.99999)},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.8, 0.75)},
    ],
    "Adagrad": [{}, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}],
    "Adadelta": [{}, {"rho": 0.8, "weight_decay": 0.1, "maximize": True}],
    "RMSprop": [{}, {"lr": 1e-3, "momentum": 0.5, "centered": True, "weight_decay": 0.1}],
    "Rprop": [{}, {"etas": (0.4, 1.5), "step_sizes": (2e-3, 0.03), "maximize": True}],
    "ASGD": [{"t0": 4}, {"lambd": 0.1, "alpha": 0.5, "weight_decay": 0.1}],
    "Adafactor": [{}, {"weight_decay": 0.1, "d": 1.5, "eps": (1e-3, 1.0), "lr": 0.4}],
    "Muon": [{}, {"nesterov": False, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}],
    "NorMuon": [{}, {"nesterov": False, "ns_steps": 2, "beta2": 0.5}],
    "Lion": [{}, {"lr": 1e-2, "weight_decay": 0.1, "maximize": True}],
    "LAMB": [{}, {"lr": 1e-2, "weight_decay": 0.0, "betas": (0.5, 0.9)}],
    # The first has an `lr`, because the tests of groups and schedules change it.
    "TransformersAdafactor": [
        {"lr": 1e-2, "relative_step": False},
        {},
        {"warmup_init": True, "scale_parameter": False, "clip_threshold": 0.5},
        {"beta1": 0.9, "weight_decay": 0.1, "decay_rate": -0.6, "eps": (1e-3, 1.0)},
    ],
    "AdamWScheduleFree": [
        {},
        {"warmup_steps": 5, "weight_decay": 0.1, "r": 0.5, "weight_lr_power": 1.0},
    ],
    "AdEMAMix": [{}, {"lr": 1e-2, "beta3_warmup": 6, "alpha_warmup": 4, "weight_decay": 0.1}],
    # From the default estimate, a few steps would move the weights by less than the tolerance.
    "Prodigy": [
        {"d0": 1e-2},
        {"d0": 1e-2, "d_coef": 5.0, "weight_decay": 0.1, "use_bias_correction": True, "beta3": 0.9},
    ],
}
ALL = [Case(name, options) for name, rows in _TABLE.items() for options in rows]
ONE_EACH = [Case(name, rows[0]) for name, rows in _TABLE.items()]
IN_TORCH = [case for case in ONE_EACH if hasattr(torch.optim, case.name)]
GUARDS = {"max_grad_norm": 1.0, "skip_nonfinite": True}
FEATURES = [
    (Case("AdamW", {"master_weights": True, "max_grad_norm": 1.0}), torch.float16),
    (Case("AdamW", {"rounding": "kahan", "skip_nonfinite": True}), torch.bfloat16),
    (Case("Lion", {"rounding": "stochastic", "capturable": True}), torch.bfloat16),
    (Case("SGD", {"rounding": "stochastic", "ema_decay": 0.9}), torch.float16),
    (Case("RAdam", {"capturable": True, **GUARDS}), torch.float64),
    (Case("Adafactor", {"rounding": "stochastic", **GUARDS}), torch.bfloat16),
    (Case("TransformersAdafactor", {"beta1": 0.9}), torch.float32),
    (Case("AdamWScheduleFree", {}), torch.float32),
    (Case("AdamW", {"state_dtype": torch.bfloat16}), torch.float64),
    (Case("AdamW", {"state_bits": 8, **GUARDS}), torch.float32),
    (Case("RMSprop", {"state_bits": 8}), torch.bfloat16),
    (Case("Lion", {"state_bits": 8}), torch.float32),
]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)
