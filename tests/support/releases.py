"""What a release leaves behind: checkpoints, pickled optimizers and its public surface.

`python -m support.releases tests/fixtures/VERSION` records those that are missing.
"""

import copy
import lzma
import pickle
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import xla_optim

from support import cases, surface
from support.own_rule import Damped
from support.training import (
    assert_identical,
    assert_same,
    make_params,
    params_of,
    snapshot,
    state_with_groups,
    to_device,
    train,
)

IN_EVAL_MODE = cases.Case("AdamWScheduleFree", {"r": 0.5})
RUNS = [
    *((case, torch.float32) for case in cases.ONE_EACH),
    (cases.Case("SGD", {"momentum": 0.9, "dampening": 0.5}), torch.float32),
    (cases.Case("AdamW", {"master_weights": True, "max_grad_norm": 1.0}), torch.bfloat16),
    (cases.Case("AdamW", {"rounding": "kahan", "skip_nonfinite": True}), torch.bfloat16),
    (cases.Case("NAdam", {"rounding": "stochastic", "state_dtype": torch.float32}), torch.float16),
    (cases.Case("AdamW", {"ema_decay": 0.5}), torch.float32),
    (cases.Case("TransformersAdafactor", {"beta1": 0.9}), torch.float32),
    (cases.Case("AdamWScheduleFree", {"warmup_steps": 4}), torch.float32),
    (cases.Case("Muon", {"blocks": 2}), torch.float32),
    (cases.Case("LAMB", {"trust_ratio": False}), torch.float32),
    (cases.Case("AdamW", {"state_bits": 8}), torch.float32),
    (cases.Case("AdEMAMix", {"state_bits": 8, "skip_nonfinite": True}), torch.float32),
    (cases.Case("RMSprop", {"state_bits": 8, "momentum": 0.5}), torch.float32),
    (cases.Case("Prodigy", {"d0": 0.01, "slice_p": 2}), torch.float32),
    (cases.Case("SGD", {"momentum": 0.9, "state_dtype": torch.bfloat16}), torch.float32),
    (cases.Case("AdamWScheduleFree", {"skip_nonfinite": True}), torch.float32),
    (cases.Case("Muon", {"state_bits": 8, "ns_coefficients": "polar_express"}), torch.float32),
    (cases.Case("NorMuon", {"state_bits": 8}), torch.float32),
    (cases.Case("Lion", {"state_bits": 8}), torch.float32),
    (cases.Case("AdamW", {"lr": 0.01}), torch.bfloat16),
    (IN_EVAL_MODE, torch.float32),
]
OWN_RULE, COMBINED = cases.Case("Damped", {}), cases.Case("Combined", {})
# One for each kind of state.
PICKLED_ON_XLA = (
    "AdamW",
    "NAdam",
    "Adafactor",
    "AdamW-master_weights-max_grad_norm",
    "AdamW-rounding-skip_nonfinite",
    "AdamW-ema_decay",
    "AdamW-state_bits",
    "AdEMAMix-state_bits-skip_nonfinite",
    "Prodigy-d0",
    "NorMuon-state_bits",
    "AdamWScheduleFree-skip_nonfinite",
    "Damped",
    "Combined",
)


def on_cpu(state_dict):
    return tree_map_only(torch.Tensor, lambda x: x.cpu().clone(), state_dict)


def step_on_nan(optimizer):
    for param in params_of(optimizer):
        param.grad = param.detach() * torch.nan
    optimizer.step()


def mid_run(case, shapes, dtype, device):
    shapes = [(4, 6), (4, 6), (6, 3)] if "blocks" in case.options else shapes
    optimizer = case.ours(make_params(shapes, device, dtype))
    if "skip_nonfinite" in case.options:
        step_on_nan(optimizer)
    train(optimizer, 3)
    if case is IN_EVAL_MODE:
        optimizer.eval()
    return optimizer


def resume(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return train(optimizer, 3, start=3)


def own_rule_mid_run(shapes, device):
    """Two groups, counts that differ, and a parameter that has no state yet."""
    params = make_params(shapes, device)
    optimizer = Damped([{"params": params[:3]}, {"params": params[3:], "lr": 0.03}], beta=0.7)
    return train(optimizer, 3, missing=lambda step: (1, 2) if step == 1 else (2,))


def record(device):
    records = []
    for case, dtype in RUNS:
        optimizer = mid_run(case, case.shapes, dtype, device)
        saved = {
            "name": case.name,
            "asked": {
                key: x for key, x in case.options.items() if key in ("ema_decay", "state_bits")
            },
            "params": snapshot(optimizer)["params"],
            "state_dict": on_cpu(optimizer.state_dict()),
        }
        records.append({**saved, "continued": snapshot(resume(optimizer))})
    return records


def check(records, device, *, exact):
    assert records
    for saved in records:
        params = [to_device(x, device).requires_grad_() for x in saved["params"]]
        optimizer = getattr(xla_optim, saved["name"])(params, **saved.get("asked", {}))
        optimizer.load_state_dict(copy.deepcopy(saved["state_dict"]))
        reopened = on_cpu(optimizer.state_dict())
        states = map(state_with_groups, (reopened, saved["state_dict"]))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert reopened["param_groups"][0].items() >= saved["state_dict"]["param_groups"][0].items()
        resume(optimizer)
        if exact:
            assert_identical(optimizer, saved["continued"])
        else:
            rtol = max(1e-5, torch.finfo(params[0].dtype).eps)
            assert_same(optimizer, saved["continued"], rtol=rtol, atol=2e-4)


def record_pickles():
    """Each optimizer is pickled apart, so that the file opens without torch_xla."""
    import torch_xla  # noqa: F401

    records = {}
    for device in ("cpu", "xla"):
        for case, dtype in [*RUNS, (OWN_RULE, torch.float32), (COMBINED, torch.float32)]:
            name = str(case)
            if device == "xla" and name not in PICKLED_ON_XLA:
                continue
            # torch_xla 2.5 unpickles equal 0-d tensors into one buffer, which a step then donates.
            shapes = [shape for shape in case.shapes if shape or device == "cpu"]
            if case is OWN_RULE:
                optimizer = own_rule_mid_run(shapes, device)
            elif case is COMBINED:
                params = make_params(shapes, device)
                members = xla_optim.Lion(params[:2]), xla_optim.AdamW(params[2:])
                optimizer = train(xla_optim.combine(*members, max_grad_norm=1.0), 3)
            else:
                optimizer = mid_run(case, shapes, dtype, device)
            records[device, name] = {
                "pickle": pickle.dumps(optimizer, protocol=4),
                "class": type(optimizer).__name__,
                "groups": on_cpu(optimizer.state_dict())["param_groups"],
                "skipped_steps": int(optimizer.skipped_steps),
                "saved": snapshot(optimizer),
                "continued": snapshot(resume(optimizer)),
            }
    return records


def read_pickles(path):
    return pickle.loads(lzma.decompress(path.read_bytes()))


def record_release(stem):
    writers = {
        ".pt": lambda path: torch.save(record("cpu"), path),
        ".pickles.xz": lambda path: path.write_bytes(
            lzma.compress(pickle.dumps(record_pickles(), protocol=4))
        ),
        ".surface.json": lambda path: path.write_text(surface.as_json(surface.describe())),
    }
    for suffix, write in writers.items():
        path = Path(stem + suffix)
        if path.exists():
            print(f"kept {path}")
        else:
            write(path)
            print(f"recorded {path}")


if __name__ == "__main__":
    record_release(sys.argv[1])
