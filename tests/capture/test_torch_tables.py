"""Every differentiable op and every module in torch's own tables, with and without capture."""

import os

import pytest
from capture import torch_tables

from support.isolation import Crashed, Isolated

pytestmark = pytest.mark.xla

# Entries whose samples raise or abort on plain torch_xla 2.9.
NOT_ON_XLA = """
    chalf linalg_slogdet linalg_svd logdet nn_functional_pad_replicate_negative pca_lowrank
    sparse_mm_reduce sparse_sampled_addmm svd svd_lowrank tensor_split to_sparse
    nn_FractionalMaxPool2d nn_FractionalMaxPool3d nn_LazyConv1d nn_LazyConv2d nn_LazyConv3d
    nn_LazyConvTranspose1d nn_LazyConvTranspose2d nn_LazyConvTranspose3d
"""
# The other entries that are traced as usual, though torch_xla lowers them and reads nothing.
TRACED_AS_USUAL = """
    __radd__ __rmul__ __rsub__ cdouble cfloat H mH norm_nuc to
    nn_GRU nn_LSTM nn_MaxPool3d nn_RNN
"""


@pytest.fixture(scope="module")
def isolated():
    yield (process := Isolated())
    process.close()


@pytest.mark.parametrize("name", [*torch_tables.OPS, *torch_tables.MODULES])
def test_an_entry(name, isolated):
    compare = torch_tables.compare_op if name in torch_tables.OPS else torch_tables.compare_module
    outcome = isolated.call(compare, name)
    if outcome is None:
        assert name in NOT_ON_XLA.split()
    elif name == "normal_number_mean":  # Its samples have no tensor on the device.
        assert outcome.nodes == 0
    elif name in TRACED_AS_USUAL.split() or name.startswith("masked_"):
        assert outcome.reasons or outcome.nodes == 4
    elif outcome.reasons:
        assert outcome.reasons <= {"CPU_FALLBACK", "READ"}
    else:
        assert outcome.nodes == 4  # Forward and backward, twice.


def test_a_crash_fails_one_call_alone(isolated):
    with pytest.raises(Crashed):
        isolated.call(os.abort)
    assert isolated.call(abs, -1) == 1
