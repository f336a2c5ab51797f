"""A failed or hung build costs one warning and a slower back end, never the run."""

import importlib.util
import json
import os
import select
import signal
import threading

import pytest

from xla_optim import build_cache

from support.training import run_python

# A new process, because kernels, failures and warnings are all remembered in one.
TRAIN = """
import json, resource, sys, tempfile, warnings
import pytest, torch, xla_optim
from xla_optim import build_cache, shim
from support.training import assert_same, backends_of, make_params, train

fault, with_shim = sys.argv[1], sys.argv[2] == "True"
if fault == "hangs on --version":
    build_cache._VERSION_TIMEOUT_SECONDS = 2
if fault == "hangs":
    build_cache.TIMEOUT_SECONDS = shim.BUILD_TIMEOUT_SECONDS = 2

def run(module, name):
    optimizer = getattr(module, name)(make_params([(3,), (4,)]))
    return train(optimizer, 10, missing=lambda step: [1] * (step % 2))

expected = {name: run(torch.optim, name) for name in ("NAdam", "Adamax")}
if fault == "no room":
    tempfile.tempdir = None  # So that gettempdir() searches again, and raises.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

result = {"backends": []}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name, reference in expected.items():
        ours = run(xla_optim, name)
        assert_same(ours, reference)
        result["backends"] += backends_of(ours)
    for _ in range(3 * with_shim):
        with xla_optim.skip_meta_reference(), pytest.raises(build_cache.BuildError):
            shim.build()
result["warnings"] = [str(x.message) for x in caught if "xla_optim" in str(x.message)]
print(json.dumps(result))
"""

# What the compiler does for `--version` and for a build, and what the warning says.
FAULTS = {
    "fails": ("echo 1.0", "echo 'main.cpp: error: out of order' >&2; exit 1", "out of order"),
    "writes nothing": ("echo 1.0", "exit 0", "built nothing"),
    "hangs": ("echo 1.0", "sleep 600 & wait", "did not finish in time"),
    "hangs on --version": ("sleep 600 & wait", "exit 1", "--version` did not finish in time"),
    "bad CXX": ("exit 1", "exit 1", "is not a command line"),
    "no room": ("echo 1.0", "exit 1", "No usable temporary directory"),
}


def write_compiler(folder, on_version, on_build):
    script, log = folder / "cxx", folder / "builds"
    log.touch()
    script.write_text(
        f'#!/bin/sh\nif [ "$1" = --version ]; then {on_version}\n'
        f'else echo >> "{log}"; {on_build}\nfi\n'
    )
    script.chmod(0o700)
    return script, log


@pytest.mark.parametrize("fault", FAULTS)
def test_training_goes_on_after_one_warning(fault, tmp_path):
    with_shim = importlib.util.find_spec("torch_xla") is not None
    on_version, on_build, cause = FAULTS[fault]
    script, log = write_compiler(tmp_path, on_version, on_build)
    environment = {
        "CXX": "g++ '" if fault == "bad CXX" else str(script),
        "XLA_OPTIM_CACHE_DIR": str(tmp_path / "cache"),
        "TMPDIR": str(tmp_path),
    }
    result = json.loads(run_python("-c", TRAIN, fault, with_shim, env=environment))
    assert result["backends"] == ["foreach", "foreach"]
    # One for the kernels of both rules, and one for the shim.
    assert [cause in text for text in result["warnings"]] == [True] * (1 + with_shim), result
    reaches_the_build = fault in ("fails", "writes nothing", "hangs")
    assert len(log.read_text()) == reaches_the_build * (1 + with_shim)


@pytest.fixture
def hung_compiler(monkeypatch, tmp_path):
    """A pipe that the compiler's child writes to once, and holds open as long as it lives."""
    os.mkfifo(tmp_path / "alive")
    pipe = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    child = f'(echo; exec sleep 600) > "{tmp_path}/alive" & wait'
    monkeypatch.setenv("CXX", str(write_compiler(tmp_path, "echo 1.0", child)[0]))
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(tmp_path / "cache"))
    yield pipe
    os.close(pipe)


def next_byte(pipe):
    assert select.select([pipe], [], [], 120)[0], "nothing was written, and the pipe is still open"
    return os.read(pipe, 1)


def test_timeout_ends_the_compilers_children(hung_compiler, tmp_path):
    with pytest.raises(build_cache.BuildError, match="was stopped"):
        build_cache.load_library("example", "", [], timeout=3)
    assert [next_byte(hung_compiler), next_byte(hung_compiler)] == [b"\n", b""]
    assert not list(tmp_path.glob("cache/*/building-*"))


def test_interrupt_ends_the_compilers_children_and_is_not_remembered(hung_compiler, tmp_path):
    def interrupt():
        next_byte(hung_compiler)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, interrupt).start()  # Once Popen has returned.
            build_cache.load_library("example", "", [], timeout=200)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert next_byte(hung_compiler) == b""
    write_compiler(tmp_path, "echo 1.0", "echo tried again; exit 1")
    with pytest.raises(build_cache.BuildError, match="tried again"):
        build_cache.load_library("example", "", [])
