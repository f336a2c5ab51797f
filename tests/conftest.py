"""Environment for every test, and the rules for skipping by missing hardware."""

import importlib.util
import os
import tempfile
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent

# Subprocesses inherit these. TPU discovery would otherwise query a cloud metadata server.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS)])

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Each has an optimizer with an ATen kernel, one with a generated kernel, and one with reductions.
SAMPLES = (("AdamW", "SGD", "NAdam", "Adafactor"), ("Adam", "RAdam", "ASGD", "Lion", "Muon"))


def pytest_configure(config):
    # Worker processes inherit the variable, and so share one cache that is not the user's.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="xla_optim-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["XLA_OPTIM_CACHE_DIR"] = cache.name


@pytest.fixture(scope="session", autouse=True)
def xla_started():
    """Autograd counts the devices at its first backward pass, even one on the CPU."""
    if HAS_XLA:
        import torch_xla

        torch_xla.device()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def device(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=["xla", "triton", "libtpu"],
        help="fail instead of skipping tests with this mark",
    )
    parser.addoption(
        "--sample",
        type=int,
        choices=range(len(SAMPLES) + 1),
        help=f"sweep only one of {SAMPLES}, or all the other optimizers",
    )


def sample_of(name):
    return next((i for i, names in enumerate(SAMPLES) if name in names), len(SAMPLES))


def pytest_collection_modifyitems(config, items):
    sample = config.getoption("sample")

    def is_left_out(item):
        is_sweep = item.get_closest_marker("sweep")
        return is_sweep and sample_of(item.callspec.params["case"].name) != sample

    if sample is not None:
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]
    # The longest first, so that no worker is left with one of them at the end.
    items.sort(key=lambda item: item.path.parent.name != "integration")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA:
        pytest.skip("torch_xla is not installed")
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU on this machine")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for mark in item.config.getoption("require"):
        if report.skipped and item.get_closest_marker(mark):
            report.outcome = "failed"
            report.longrepr = f"--require {mark}: this test may not be skipped ({report.longrepr})"
    return report
