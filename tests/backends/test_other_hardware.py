"""What is laid out for TPUs and GPUs: its values on XLA:CPU, and their real compilers' figures."""

import math
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim.compat import xla_runtime

from support import cases
from support.training import assert_same, give_grads, make_params, params_of, run_python, train

COMPILERS = Path(__file__).parents[2] / "profiling" / "compilers"
SHAPES = [(130, 130), (33, 32), (33, 32), (7,), (7,)]


@pytest.mark.parametrize("hardware", ["TPU", "CUDA"])
@pytest.mark.parametrize(
    "case",
    [
        cases.Case("Adam", {"amsgrad": True, "weight_decay": 0.1, "betas": (0.4, 0.9)}),
        cases.Case("RAdam", {}),
    ],
    ids=str,
)
@pytest.mark.xla
def test_values_do_not_depend_on_the_tuning(case, hardware, monkeypatch):
    monkeypatch.setattr(xla_runtime, "hardware", lambda: hardware)
    ours = case.ours(make_params(SHAPES, "xla"), max_grad_norm=1.0, skip_nonfinite=True)
    reference = case.reference(make_params(SHAPES), max_grad_norm=1.0)
    for size in (math.nan, 1e25):
        for optimizer in (ours, reference):
            give_grads(params_of(train(optimizer, 3)), 0)
            params_of(optimizer)[1].grad.fill_(size)
        ours.step()
    reference.step()  # Only the finite one.
    assert ours.skipped_steps.item() == 1
    assert ours.grad_norm.item() == pytest.approx(1e25 * math.sqrt(33 * 32), rel=1e-4)
    assert_same(ours, reference, rtol=1e-4)


@pytest.mark.xla
def test_the_finite_check_takes_no_bits_of_float64():
    import torch_xla

    params = make_params([(3,)], "xla", torch.float64)
    optimizer = xla_optim.SGD(params, max_grad_norm=1.0, grad_norm_type=math.inf)
    params[0].grad = torch.tensor([1, math.nan, 2], dtype=torch.float64).to("xla")
    optimizer.step()
    assert "bitcast" not in torch_xla._XLAC._get_xla_tensors_hlo(params)
    assert optimizer.grad_norm.cpu().isnan()


def figures(*arguments):
    """The numbers in the rows of the table."""
    lines = run_python(COMPILERS, *arguments).strip().splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


@pytest.mark.libtpu
def test_cycles_on_a_tpu():
    stochastic, guarded = figures("--tables", "features", "--chips", "v5e", "--dtypes", "bfloat16")
    assert float(stochastic[-1]) <= 1.05
    assert float(guarded[-1]) <= 1.005


@pytest.mark.xla
def test_launches_on_a_gpu():
    rows = [list(map(int, row[1:])) for row in figures("--tables", "gpu")]
    assert len(rows) == 2
    for theirs, ours, guarded in rows:
        assert ours <= 0.1 * theirs
        assert guarded <= 0.5 * theirs


@pytest.mark.xla
def test_torchs_checkpointing_saves_as_much_memory_as_torch_xlas():
    none, torch_xlas, *ours = (float(row[1]) for row in figures("--tables", "recomputation"))
    assert torch_xlas < none / 2 and len(ours) == 3 and max(ours) <= torch_xlas
