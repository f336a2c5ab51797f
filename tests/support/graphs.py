"""Captures `step()` in a CUDA graph, or on the CPU in a stand-in for one."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xla_optim.backends.platform import Platform

from support.training import params_of, train


class StandInGraph(TorchDispatchMode):
    """Repeats the same ops on the same memory with the same numbers, and runs no Python of ours."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read"
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.namespace == "aten":
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)


def warm_up(optimizer, steps):
    if not params_of(optimizer)[0].is_cuda:
        return train(optimizer, steps)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(optimizer, steps)
    torch.cuda.current_stream().wait_stream(stream)
    return optimizer


def captured(optimizer, stand_in=StandInGraph):
    if params_of(optimizer)[0].is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        return graph
    held = tree_leaves([optimizer.param_groups, [*optimizer.state.values()]])
    written = [x.detach() for x in held if torch.is_tensor(x)]
    before = [x.clone() for x in written]
    with (
        mock.patch.object(Platform, "is_capturing", lambda *_: True),
        mock.patch("torch.from_numpy", side_effect=AssertionError("a graph cannot copy it")),
        stand_in() as graph,
    ):
        optimizer.step()
    torch._foreach_copy_(written, before)  # Capturing runs nothing.
    return graph
