import os
import subprocess
import sys

import pytest

from xla_optim import config


@pytest.fixture(scope="session")
def shim_cache(tmp_path_factory):
    """One cache for all these tests, so that the shim is compiled once."""
    return tmp_path_factory.mktemp("shim_cache")


@pytest.fixture(autouse=True)
def use_shim_cache(monkeypatch, shim_cache):
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(shim_cache))


@pytest.fixture(scope="session")
def run_python(shim_cache):
    """Runs a fresh interpreter with none of our variables set but the given ones."""

    def run(*arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if k not in config.VARIABLES or k == "CXX"}
        environment = {**inherited, "XLA_OPTIM_CACHE_DIR": str(shim_cache), **variables}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run
