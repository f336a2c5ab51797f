"""The foreach back end cuts a large tensor into chunks, which must not show in the result."""

import torch

import xla_optim
from xla_optim.backends.eager import foreach

from support.training import assert_identical, backends_of, make_params, train


def test_each_chunk_draws_its_own_rounding_noise(monkeypatch):
    monkeypatch.setattr(foreach, "_CPU_CHUNK_PER_THREAD", 64)
    shapes, results = [(5,), (200 * torch.get_num_threads(),)], []
    for backend in ("foreach", "tensor"):
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
        params = make_params(shapes, dtype=torch.bfloat16)
        # A power of two, so that the products are exact with or without a fused multiply-add.
        results.append(train(xla_optim.SGD(params, lr=2**-8, rounding="stochastic"), 2))
        assert backends_of(results[-1]) == {backend}
    assert_identical(*results)
