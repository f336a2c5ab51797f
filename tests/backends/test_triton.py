"""The generated CUDA kernels, without a GPU: interpreted for values, and compiled ahead of time."""

import importlib.metadata

import pytest

from support.training import run_python

pytestmark = pytest.mark.triton


def test_the_interpreter_agrees_with_the_reference():
    output = run_python("-m", "support.triton_checks", "interpret", env={"TRITON_INTERPRET": "1"})
    assert int(output.split()[-1]) > 80


def test_a_kernel_is_tried_first_and_a_faulty_one_gives_way_to_foreach():
    """Triton's interpreter on CPU tensors stands in for a GPU."""
    output = run_python("-m", "support.triton_checks", "trials", env={"TRITON_INTERPRET": "1"})
    assert output.split()[-1] == "4"


def test_kernels_compile_to_vectors_and_round_without_dividing(tmp_path):
    """CI runs it with the oldest Triton for an A100, and with later ones for an H100."""
    architecture = 80 if importlib.metadata.version("triton").startswith("3.1.") else 90
    output = run_python(
        "-m", "support.triton_checks", architecture, env={"TRITON_CACHE_DIR": str(tmp_path)}
    )
    assert int(output.split()[-1]) > 40
