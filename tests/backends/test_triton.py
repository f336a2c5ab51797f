"""The generated CUDA kernels, without a GPU: interpreted for values, and compiled ahead of time."""

import pytest

from support.training import run_python

pytestmark = pytest.mark.triton


def test_the_interpreter_agrees_with_the_tensor_back_end():
    output = run_python("-m", "support.triton_checks", "interpret", env={"TRITON_INTERPRET": "1"})
    assert int(output.split()[-1]) > 100


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(architecture, tmp_path):
    output = run_python(
        "-m", "support.triton_checks", architecture, env={"TRITON_CACHE_DIR": str(tmp_path)}
    )
    assert int(output.split()[-1]) > 15
