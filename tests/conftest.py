"""Environment for every test, and the rules for skipping by missing hardware."""

import importlib.util
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent

# Subprocesses inherit these. TPU discovery would otherwise query a cloud metadata server.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# bitsandbytes looks for kernels on the Hub when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
# Each XLA:CPU program takes dozens of memory maps, and Linux allows a process 65,530 of them.
os.environ["XLA_COMPILATION_CACHE_SIZE"] = "512"
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS)])

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
HAS_TRITON = importlib.util.find_spec("triton") is not None


def pytest_configure(config):
    # Worker processes inherit the variable, and so share one cache that is not the user's.
    if not hasattr(config, "workerinput"):
        temporary = tempfile.TemporaryDirectory(prefix="xla_optim-tests-")
        config.add_cleanup(temporary.cleanup)
        os.environ["XLA_OPTIM_CACHE_DIR"] = config.getoption("build_cache") or temporary.name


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


@pytest.fixture
def undoing_swaps(monkeypatch):
    from support import swapping

    with swapping.isolated(monkeypatch):
        yield


def pytest_addoption(parser):
    add = parser.addoption
    add("--no-skips", action="store_true", help="fail a test that skips, but for CUDA or libtpu")
    add("--libtpu", action="store_true", help="run the test that needs libtpu in .venv-tpu")
    add("--build-cache", type=os.path.abspath, help="keep generated kernels and the shim here")
    add(
        "--cases",
        choices=sorted(path.stem for path in (TESTS / "selections").glob("*.txt")),
        help="run only the cases that this list in tests/selections names",
    )


def select(config, items, name):
    """Each line is the start of test ids, in which * stands for anything."""
    lines = (TESTS / "selections" / f"{name}.txt").read_text().splitlines()
    chosen = set()
    for line in (line for line in lines if line and not line.startswith("#")):
        pattern = re.compile("tests/" + ".*".join(map(re.escape, line.split("*"))))
        found = {item for item in items if pattern.match(item.nodeid)}
        if not found and config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            raise pytest.UsageError(f"No test matches {line!r} in selections/{name}.txt")
        chosen |= found
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if name := config.getoption("cases"):
        select(config, items, name)
    # The longest first, so that no worker is left with one of them at the end.
    items.sort(key=lambda item: item.path.parent.name != "integration")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not HAS_XLA:
        pytest.skip("torch_xla is not installed")
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU on this machine")
    if item.get_closest_marker("libtpu") and not item.config.getoption("libtpu"):
        pytest.skip("it needs libtpu, and runs only with --libtpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("cuda") or item.get_closest_marker("libtpu")
    if report.skipped and item.config.getoption("no_skips") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"--no-skips: this test may not be skipped ({report.longrepr})"
    return report
