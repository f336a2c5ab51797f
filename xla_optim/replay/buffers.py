"""Which device buffer each of the program's tensors had before a traced call."""

import contextlib
from collections import defaultdict
from collections.abc import Container

from torch import Tensor

from xla_optim.compat import xla_graphs, xla_runtime
from xla_optim.compat.tensors import storage_id
from xla_optim.replay.obstacles import Obstacle


class Buffers:
    """A clone shares its original's buffer, and so do equal scalars, Python numbers included. They
    are then one input of the graph, which a replay could not take apart.
    """

    def __init__(self, tensors: list[Tensor], args: list[Tensor]) -> None:
        xla_graphs.wait_for_launches()
        self._read(tensors)
        if shared := [x for x in args if not x.ndim or self._owners(x)[1:]]:
            _separate(shared)
            xla_graphs.wait_for_launches()
            self._read(tensors)

    def has_moved(self, tensor: Tensor) -> bool:
        """A copy through `.data` leaves no other trace."""
        return id(tensor) in self._of and _buffer_of(tensor) != self._of[id(tensor)]

    def check(self, inputs: list[tuple[int | None, Tensor]], known: Container[int]) -> None:
        """Raises if an input could be either of two, which it separates for the next call."""
        shared: list[Tensor] = []
        for input_id, tensor in inputs:
            owners = self._owners(tensor) if input_id is not None else []
            shared += owners if owners[1:] or (not tensor.ndim and input_id not in known) else ()
        if shared:
            _separate([x for x in shared if not self.has_moved(x)])
            cause = f"it cannot tell a tensor of shape {tuple(shared[0].shape)} from an equal one"
            raise Obstacle(cause, "Do not clone it, or set it to a number, between calls.")

    def _read(self, tensors: list[Tensor]) -> None:
        self._of: dict[int, int] = {}
        self._by_buffer: dict[int | None, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            if tensor._base is None and (buffer := _buffer_of(tensor)) is not None:
                self._of[id(tensor)] = buffer
                self._by_buffer[buffer][storage_id(tensor)] = tensor
                if not tensor.ndim:  # An input bears the id of the last to use it for a first time.
                    tensor.detach().logical_not()

    def _owners(self, tensor: Tensor) -> list[Tensor]:
        return list(self._by_buffer.get(_buffer_of(tensor), {}).values())


def _buffer_of(tensor: Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):  # Garbage, whose buffer has been donated.
        if not xla_runtime.is_pending([tensor]):
            return xla_graphs.buffers([tensor])[0]
    return None


def _separate(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        xla_graphs.give_own_buffer(tensor)
        xla_runtime.compute([tensor])
