"""Tells a program's 0-d tensors from the Python numbers that have the same value."""

import contextlib
from collections import defaultdict
from collections.abc import Container

from torch import Tensor

from xla_optim.compat import xla_graphs, xla_runtime
from xla_optim.replay.obstacles import Obstacle


class SharedScalars:
    """Equal scalars share a buffer, and so are one input, which bears the id of its last user."""

    def __init__(self, tensors: list[Tensor]) -> None:
        scalars = [x for x in tensors if not x.ndim and x._base is None]
        scalars = [x for x in scalars if not xla_runtime.is_pending([x])]
        self._by_buffer: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for scalar in scalars:
            with contextlib.suppress(RuntimeError):  # Garbage, whose buffer has been donated.
                (buffer,) = xla_graphs.buffers([scalar])
                scalar.detach().logical_not()  # Only its first use leaves its id.
                self._by_buffer[buffer][xla_runtime.tensor_id(scalar)] = scalar

    def check(self, inputs: list[tuple[int | None, Tensor]], known: Container[int]) -> None:
        """Raises if an input could be either, after seeing to it that the next call is clear."""
        shared: list[Tensor] = []
        for input_id, tensor in inputs:
            if input_id is not None and not tensor.ndim:
                owners = self._by_buffer.get(xla_graphs.buffers([tensor])[0], {})
                shared += owners.values() if len(owners) > 1 or input_id not in known else ()
        for scalar in shared:
            xla_graphs.give_own_buffer(scalar)
        if shared:
            raise Obstacle("it cannot tell a 0-d tensor from an equal number", "Give it an axis.")
