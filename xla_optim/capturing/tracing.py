"""One trace on placeholders, from its first tensor to the check that none of them is left."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from xla_optim.capturing.obstacles import Reason, Refused
from xla_optim.compat import spmd, xla_graphs, xla_runtime, xla_writes
from xla_optim.compat.xla_builder import Computation

_T = TypeVar("_T")


class TensorSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device_dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        device_dtype, _ = xla_runtime.device_type(tensor)
        return cls(tensor.shape, tensor.dtype, device_dtype, tensor.requires_grad, tensor.is_leaf)


class Lowered(NamedTuple):
    """An XLA computation, with what is needed to call it as one node."""

    name: str
    computation: Computation
    operands: list[int]  # Indices into the call's tensors. Negative ones are into the constants.
    constants: list[Tensor]
    casts: list[torch.dtype | None]  # A node's results have the device's own dtypes.

    def __call__(self, tensors: Sequence[Any]) -> list[Tensor]:
        """Adds the node, and returns its results without functional wrappers."""
        operands = list(map([*tensors, *self.constants].__getitem__, self.operands))
        results = xla_graphs.call(self.name, self.computation, operands)[: len(self.casts)]
        if any(self.casts):
            return [
                xla_runtime.unwrap(xla_writes.wrap(result).to(dtype)) if dtype else result
                for result, dtype in zip(results, self.casts, strict=True)
            ]
        return results


class Trace:
    def __init__(self, device: torch.device) -> None:
        self._device, self._survivors = device, xla_graphs.Survivors()
        self._first_id = xla_graphs.new_tensor_id(device)
        self.watch = self._survivors.watch

    @classmethod
    def run(cls, device: torch.device, body: Callable[["Trace"], _T]) -> _T:
        if spmd.is_on() and not xla_graphs.has_free_placeholders():
            raise Refused(Reason.NO_PLACEHOLDERS)
        trace = cls(device)
        result = xla_graphs.trace_in_isolation(device, lambda: body(trace), trace._survivors.disarm)
        if trace._survivors.were_found:
            raise Refused(Reason.SURVIVOR)
        return result

    def placeholders(
        self, forms: Sequence[TensorSpec], examples: Sequence[Tensor | None] = ()
    ) -> list[Tensor]:
        self.watch(made := xla_graphs.placeholders(forms, examples, self._device))
        for tensor, form in zip(made, forms, strict=True):
            if xla_runtime.device_type(tensor)[0] != form.device_dtype:
                raise Refused(Reason.NARROWED_TYPES)
        return made

    def call(self, graph: fx.GraphModule, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(_Watching(graph, self.watch).run(*inputs, enable_io_processing=False))

    def lower(self, outputs: list[Tensor], tensors: list[Tensor]) -> Lowered:
        self.watch(outputs)
        computation, parameters = self._lower(outputs, tensors) if outputs else (None, [])
        if not parameters:  # A node needs an operand.
            anchor = xla_runtime.upload(torch.zeros(1, device="cpu"), self._device)
            computation, parameters = self._lower([*outputs, anchor], tensors)
        # Constants are copied, because torch_xla shares its scalars with code that may donate them.
        constants = [
            xla_runtime.upload(x, self._device) for x in parameters if isinstance(x, Tensor)
        ]
        places = iter(range(-len(constants), 0))
        operands = [next(places) if isinstance(x, Tensor) else x for x in parameters]
        casts = [None if xla_runtime.device_type(x)[0] == x.dtype else x.dtype for x in outputs]
        # torch_xla's hash of a graph does not tell which tensors two nodes have in common.
        wiring = hashlib.blake2b(repr(operands).encode(), digest_size=16).hexdigest()
        return Lowered(f"xla::captured_{wiring}", computation, operands, constants, casts)

    def _lower(self, outputs: list[Tensor], tensors: list[Tensor]) -> xla_graphs.Lowering:
        try:
            return xla_graphs.lower(outputs, tensors, self._first_id)
        except xla_graphs.Stray as stray:
            raise Refused(Reason.UNACCOUNTED, str(stray)) from None


class _Watching(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, watch: Callable[[Any], None]) -> None:
        super().__init__(graph)
        self._watch, self.extra_traceback = watch, False

    def run_node(self, n: fx.Node) -> Any:
        self._watch(value := super().run_node(n))
        return value
