"""Checkpoints and pickles with narrow state, from the releases that kept it in another way.

`python -m support.narrow_releases FILE` records them, with that release first on the path.
"""

import io
import lzma
import pickle
import sys
from pathlib import Path

import torch

import xla_optim

from support.cases import MATRICES, Case
from support.releases import on_cpu
from support.training import make_params, snapshot, train

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
RUNS = {
    "float16": (Case("Adam", {"amsgrad": True}), HALF),
    "float16-momentum": (Case("SGD", {"momentum": 0.9}), HALF),
    "float16-factored": (Case("Adafactor", {}), HALF),
    "float16-kahan": (Case("AdamW", {"rounding": "kahan"}), HALF),
    "float16-stochastic": (Case("AdamW", {"rounding": "stochastic"}), HALF),
    "asked-float16": (Case("AdamW", {"state_dtype": HALF}), SINGLE),
    "asked-float16-master": (Case("AdamW", {"state_dtype": HALF, "master_weights": True}), HALF),
    "asked-float16-undivided": (Case("SGD", {"momentum": 0.9, "state_dtype": HALF}), SINGLE),
    "asked-float16-combined": (Case("Adam", {"state_dtype": HALF}), SINGLE),
    "asked-bfloat16": (Case("AdamW", {"state_dtype": BRAIN}), SINGLE),
    "asked-bfloat16-uncounted": (Case("SGD", {"momentum": 0.9, "state_dtype": BRAIN}), BRAIN),
}
ON_XLA = ("float16", "float16-kahan", "asked-float16", "asked-bfloat16")


def build(name, params, **options):
    case, _ = RUNS[name]
    kind = getattr(xla_optim, case.name)
    if name.endswith("combined"):
        return xla_optim.combine(kind(params[:2], **options), kind(params[2:], **options))
    return kind(params, **options)


def record():
    import torch_xla  # noqa: F401

    records = {}
    for device, names in (("cpu", RUNS), ("xla", ON_XLA)):
        for name in names:
            case, dtype = RUNS[name]
            optimizer = train(build(name, make_params(MATRICES, device, dtype), **case.options), 3)
            torch.save(on_cpu(optimizer.state_dict()), checkpoint := io.BytesIO())
            records[device, name] = {
                "checkpoint": checkpoint.getvalue(),
                "pickle": pickle.dumps(optimizer, protocol=4),
                "saved": snapshot(optimizer),
                "continued": snapshot(train(optimizer, 3, start=3)),
            }
    return records


if __name__ == "__main__":
    with Path(sys.argv[1]).open("xb") as file:
        file.write(lzma.compress(pickle.dumps(record(), protocol=4)))
    print(f"recorded {xla_optim.__version__} from {Path(xla_optim.__file__).parent}")
