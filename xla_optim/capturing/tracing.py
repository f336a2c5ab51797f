"""One trace on placeholders, from its first tensor to the check that none of them is left."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from xla_optim.capturing.obstacles import Reason, Refused
from xla_optim.capturing.running import Labelling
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

    @classmethod
    def of_result(cls, tensor: Tensor) -> "TensorSpec":
        """A node's result is cast if its op gives it a type of its own on the device."""
        spec = cls.of(tensor)
        if spec.device_dtype == spec.dtype:
            return spec
        usual = torch.empty(1, dtype=tensor.dtype, device=tensor.device)
        return spec._replace(device_dtype=xla_runtime.device_type(usual)[0])


class Lowered(NamedTuple):
    """An XLA computation, with what is needed to call it as one node."""

    name: str
    computation: Computation
    operands: list[int]  # Indices into the call's tensors. Negative ones are into the constants.
    constants: list[Tensor]
    result_count: int
    awkward: dict[int, torch.dtype]  # Results that need an op of their own, with their dtypes.

    def __call__(self, tensors: Sequence[Any]) -> list[Tensor]:
        """Adds the node, and returns its results without functional wrappers."""
        operands = list(map([*tensors, *self.constants].__getitem__, self.operands))
        results = xla_graphs.call(self.name, self.computation, operands)[: self.result_count]
        for place, dtype in self.awkward.items():
            result = xla_writes.wrap(results[place]).to(dtype)
            results[place] = xla_runtime.unwrap(torch.view_copy(result, result.shape))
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
        awkward = {place: x.dtype for place, x in enumerate(outputs) if _is_awkward(x)}
        # torch_xla's hash of a graph does not tell which tensors two nodes have in common.
        wiring = hashlib.blake2b(repr(operands).encode(), digest_size=16).hexdigest()
        name = f"xla::captured_{wiring}"
        lowered = Lowered(name, computation, operands, constants, len(outputs), awkward)
        self._check_results(lowered, outputs, tensors)
        return lowered

    def _check_results(self, node: Lowered, outputs: list[Tensor], tensors: list[Tensor]) -> None:
        """For a few ops, torch_xla declares one shape and lowers another."""
        operands = list(map([*tensors, *node.constants].__getitem__, node.operands))
        self.watch(results := xla_runtime.call(node.name, node.computation, operands))
        if any(x.shape != result.shape for x, result in zip(outputs, results, strict=False)):
            raise Refused(Reason.UNACCOUNTED, "gives a tensor of another shape than its op does")

    def _lower(self, outputs: list[Tensor], tensors: list[Tensor]) -> xla_graphs.Lowering:
        try:
            return xla_graphs.lower(outputs, tensors, self._first_id)
        except xla_graphs.Stray as stray:
            raise Refused(Reason.UNACCOUNTED, str(stray)) from None


def _is_awkward(output: Tensor) -> bool:
    """A node's results have the device's dtypes, and torch_xla aborts on one as an index."""
    is_index = output.ndim <= 1 and output.dtype in (torch.int32, torch.int64)
    return is_index or xla_runtime.device_type(output)[0] != output.dtype


class _Watching(Labelling):
    def __init__(self, graph: fx.GraphModule, watch: Callable[[Any], None]) -> None:
        super().__init__(graph)
        self._watch = watch

    def run_node(self, n: fx.Node) -> Any:
        self._watch(value := super().run_node(n))
        return value
