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
# ATen's kernel, no counter, scalar state in a generated kernel, and factored state.
SAMPLE = ("AdamW", "SGD", "NAdam", "Adafactor")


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
        "--require-xla", action="store_true", help="fail instead of skipping tests marked xla"
    )
    parser.addoption("--sample", action="store_true", help=f"sweep only {', '.join(SAMPLE)}")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return item.get_closest_marker("sweep") and item.callspec.params["case"].name not in SAMPLE

    if config.getoption("sample"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]
    # The longest first, so that no worker is left with one of them at the end.
    items.sort(key=lambda item: item.path.parent.name != "integration")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA:
        pytest.skip("torch_xla is not installed")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU on this machine")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("xla") and item.config.getoption("require_xla"):
        report.outcome = "failed"
        report.longrepr = f"--require-xla: this test may not be skipped ({report.longrepr})"
    return report
