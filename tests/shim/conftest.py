import os
import subprocess
import sys

import pytest

from xla_optim import config


@pytest.fixture(scope="session")
def run_python():
    """Runs a fresh interpreter with none of our variables set but the given ones."""

    def run(*arguments, **variables):
        kept = ("CXX", "XLA_OPTIM_CACHE_DIR")
        inherited = {k: v for k, v in os.environ.items() if k not in config.VARIABLES or k in kept}
        environment = inherited | variables
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run
