"""Trains under a variable that torch_xla reads once, and prints what came of it."""

import json
import pickle

import torch

import xla_optim

from support.places import Place, run, values

XLA = Place("xla")


def outcome(optimizer):
    param = optimizer.param_groups[0]["params"][0]
    state = optimizer.state_dict()["state"][0]
    return {"weight": values(param)[0], **{key: values(x)[0] for key, x in state.items()}}


def resumed(**options):
    optimizer = xla_optim.Adam(XLA.zeros(), lr=1.0, **options)
    checkpoint = optimizer.state_dict()
    checkpoint["state"] = {
        index: {"step": torch.tensor(1000.0), "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
        for index in range(2)
    }
    optimizer.load_state_dict(checkpoint)
    return outcome(run(optimizer, 3))


def estimate(place):
    optimizer = run(xla_optim.Prodigy(place.zeros(), d0=0.01), 3)
    optimizer = run(pickle.loads(pickle.dumps(optimizer)), 3)
    return float(optimizer.param_groups[0]["d"])


if __name__ == "__main__":
    results = {
        "first": outcome(run(xla_optim.Adam(XLA.zeros(), lr=1.0))),
        "float64": outcome(run(xla_optim.Adam(XLA.zeros(dtype=torch.float64), lr=1.0))),
        "resumed": resumed(),
        "counted on the device": resumed(skip_nonfinite=True),
        "clipped": outcome(run(xla_optim.SGD(XLA.zeros(1), 1.0, 0.9, max_grad_norm=1.0))),
        "estimates": [estimate(XLA), estimate(Place("cpu"))],
    }
    print(json.dumps(results))
