"""The back ends as places to train in, for the `where` fixture of tests/drop_in."""

from typing import NamedTuple

import pytest
import torch

from support.training import sync, to_device

CPU = ("aten", "kernel", "foreach", "tensor")
ALL = (*CPU, "xla")


class Place(NamedTuple):
    backend: str

    @property
    def device(self):
        return "xla" if self.backend == "xla" else "cpu"

    def put(self, tensor):
        return to_device(tensor, self.device)

    def zeros(self, count=2, shape=(4,), dtype=torch.float32):
        """Parameters."""
        return [torch.nn.Parameter(self.put(torch.zeros(shape, dtype=dtype))) for _ in range(count)]


def marked(backends):
    return [pytest.param(x, marks=pytest.mark.xla) if x == "xla" else x for x in backends]


def on(*backends):
    return pytest.mark.parametrize("where", marked(backends), indirect=True)


# ATen has kernels only for Adam, AdamW, SGD and Adagrad, without the precision options.
not_on_aten = on(*ALL[1:])
# A test marked `xla` may never be skipped, and one that needs an optional package may.
wherever_installed = pytest.mark.parametrize("where", ALL, indirect=True)


def fill_grads(params, value=1.0):
    for param in params:
        param.grad = to_device(torch.full(param.shape, value, dtype=param.dtype), param.device)


def run(optimizer, steps=1, *, grad=1.0, params=None):
    """Steps with the same gradient in every element."""
    if params is None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
    for _ in range(steps):
        fill_grads(params, grad)
        optimizer.step()
        sync()
    return optimizer


def values(*tensors):
    """All elements, in one list."""
    return [x for tensor in tensors for x in tensor.detach().cpu().flatten().tolist()]


def assert_filled(tensors, value, *, rel=1e-5):
    found = values(*tensors)
    assert found
    assert found == pytest.approx([value] * len(found), rel=rel, abs=0), f"{found}, not {value}"
