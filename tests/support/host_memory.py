"""Counts the bytes of the CPU tensors that are alive at once."""

import math

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.training import give_grads, make_params, params_of, snapshot, sync, train


class HostBytes(TorchDispatchMode):
    """Sees what every op allocates, inside torch_xla too."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {ref for ref, _ in storages((args, kwargs))}
        self._live = {ref: size for ref, size in self._live.items() if not ref.expired()}
        self._live.update((ref, size) for ref, size in storages(result) if ref not in given)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def storages(values):
    for x in tree_leaves(values):
        if isinstance(x, torch.Tensor) and x.is_cpu:
            yield StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()


def assert_state_is_not_built_up(build, shapes):
    """`build` makes an AdamW on XLA, with parameters of these shapes and of a given dtype."""
    limit = 2 * 4 * max(map(math.prod, shapes))

    def check(action, *arguments):
        with HostBytes() as memory:
            action(*arguments)
        assert memory.peak <= limit, (action.__name__, memory.peak, limit)

    made, stepped = build(torch.float32), build(torch.float32)
    check(made.init_state)
    give_grads(params_of(stepped), 0)
    sync()
    check(stepped.step)
    sync()
    for dtype in (torch.float32, torch.bfloat16):
        reference = train(torch.optim.AdamW(make_params(shapes, dtype=dtype)), 1)
        first, second = build(torch.float32), build(torch.float32)
        check(first.load_state_dict, reference.state_dict())
        check(second.load_state_dict, first.state_dict())
        expected = snapshot(reference)["state"]
        torch.testing.assert_close(
            snapshot(second)["state"], expected, rtol=0, atol=0, check_dtype=False
        )
