"""Checkpoints with their continuation. `python -m support.releases FILE` records a release's."""

import copy
import sys

import torch
from torch.utils._pytree import tree_map_only

import xla_optim

from support import cases
from support.training import (
    assert_identical,
    assert_same,
    make_params,
    params_of,
    snapshot,
    to_device,
    train,
)

RUNS = [
    *((case, torch.float32) for case in cases.ONE_EACH),
    (cases.Case("SGD", {"momentum": 0.9, "dampening": 0.5}), torch.float32),
    (cases.Case("AdamW", {"master_weights": True, "max_grad_norm": 1.0}), torch.bfloat16),
    (cases.Case("AdamW", {"rounding": "kahan", "skip_nonfinite": True}), torch.bfloat16),
    (cases.Case("NAdam", {"rounding": "stochastic", "state_dtype": torch.float32}), torch.float16),
]


def on_cpu(state_dict):
    return tree_map_only(torch.Tensor, lambda x: x.cpu().clone(), state_dict)


def record(device):
    records = []
    for case, dtype in RUNS:
        optimizer = case.ours(make_params(case.shapes, device, dtype))
        if "skip_nonfinite" in case.options:
            for param in params_of(optimizer):
                param.grad = param.detach() * torch.nan
            optimizer.step()
        train(optimizer, 3)
        saved = {
            "name": case.name,
            "params": snapshot(optimizer)["params"],
            "state_dict": on_cpu(optimizer.state_dict()),
        }
        records.append({**saved, "continued": snapshot(train(optimizer, 3, start=3))})
    return records


def check(records, device, *, exact):
    assert records
    for saved in records:
        params = [to_device(x, device).requires_grad_() for x in saved["params"]]
        optimizer = getattr(xla_optim, saved["name"])(params)
        optimizer.load_state_dict(copy.deepcopy(saved["state_dict"]))
        reopened = on_cpu(optimizer.state_dict())
        torch.testing.assert_close(reopened["state"], saved["state_dict"]["state"], rtol=0, atol=0)
        assert reopened["param_groups"][0].items() >= saved["state_dict"]["param_groups"][0].items()
        train(optimizer, 3, start=3)
        if exact:
            assert_identical(optimizer, saved["continued"])
        else:
            rtol = max(1e-5, torch.finfo(params[0].dtype).eps)
            assert_same(optimizer, saved["continued"], rtol=rtol, atol=2e-4)


if __name__ == "__main__":
    torch.save(record("cpu"), sys.argv[1])
