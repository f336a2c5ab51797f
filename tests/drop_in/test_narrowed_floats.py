"""Where torch_xla stores float32 as bfloat16, counts and coefficients stay exact."""

import json
import math
from pathlib import Path

import pytest

from support.training import run_python

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module", params=["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def results(request):
    job = Path(__file__).parent / "jobs" / "narrowed_floats.py"
    return json.loads(run_python(job, env={request.param: "1"}).splitlines()[-1])


def roughly(expected):
    return pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", ["first", "float64"])
def test_beta2_does_not_become_one(name, results):
    assert results[name] == roughly({"weight": -1, "step": 1, "exp_avg": 0.1, "exp_avg_sq": 0.001})


@pytest.mark.parametrize("name", ["resumed", "counted on the device"])
def test_counts_are_exact_past_256(name, results):
    assert results[name]["step"] == 1003
    corrections = [math.sqrt(1 - 0.999**step) for step in (1001, 1002, 1003)]
    assert results[name]["weight"] == roughly(-sum(corrections))


def test_clipping(results):
    assert results["clipped"] == roughly(
        {"weight": -0.5, "momentum_buffer": 0.5, "rounding_step": 1}
    )


def test_prodigys_estimate_grows_as_on_the_cpu(results):
    on_xla, on_cpu = results["estimates"]
    assert on_cpu > 0.05 and on_xla == roughly(on_cpu)
