"""The one look at all gradients that clipping and skipping need before any update."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import ops, xla_runtime
from xla_optim.backends import xla_computation
from xla_optim.backends.xla_lowering import Lowered, Lowering
from xla_optim.graph import Kind, Level, Node, Value, as_node, leaf, schedule
from xla_optim.tensors import as_real, is_plain, is_xla
from xla_optim.tracing import evaluate
from xla_optim.tracing.rounding import is_finite
from xla_optim.tracing.settings import Number, Slot
from xla_optim.tracing.stages import GRAD_NORM, GRAD_SCALE, SKIP

FOUND_INF, SKIPPED = "_found_inf", "_skipped"
_RAW_NORM = "_raw_norm"


class GateSpec(NamedTuple):
    clip_norm_type: float | None
    skip_nonfinite: bool
    has_grad_scale: bool
    has_found_inf: bool

    @property
    def norm_type(self) -> float | None:
        """To find inf and NaN alone, the largest element does: it cannot overflow."""
        return self.clip_norm_type or (math.inf if self.skip_nonfinite else None)

    @property
    def skips(self) -> bool:
        return self.skip_nonfinite or self.has_found_inf


class Gate:
    def __init__(self, spec: GateSpec, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
        self._spec, self.skips = spec, spec.skips
        once = {id(param): position for position, param in enumerate(params)}
        self._positions = [i for i in once.values() if grads[i] is not None]
        devices = [grads[i].device for i in self._positions]
        self.device: torch.device = min(devices, key=lambda d: (d.type != "xla", d.type == "cpu"))
        wide = any(_dtype_on_device(grads[i]).to_real() is torch.float64 for i in self._positions)
        self._dtype = torch.float64 if wide else torch.float32
        self._elsewhere: list[int] = []
        if spec.norm_type is None:
            self._positions = []
        elif self.device.type == "xla":
            self._elsewhere = [i for i in self._positions if grads[i].device != self.device]
            self._positions = [i for i in self._positions if grads[i].device == self.device]
        self._computation: tuple[object, xla_runtime.Computation] | None = None

        shared = {GRAD_SCALE: spec.has_grad_scale, GRAD_NORM: spec.clip_norm_type, SKIP: spec.skips}
        slot = Slot.HOST if self.device.type == "cpu" else Slot.DEVICE
        self.structure = tuple((name, slot) for name, used in shared.items() if used)

    def run(self, grads: Sequence[Any], given: dict[str, Tensor]) -> dict[str, Tensor]:
        """`given`, with whichever of the gradient norm, the verdict and the new count apply."""
        given = {name: self._here(tensor) for name, tensor in given.items()}
        inputs, outputs = _decision(self._spec)
        own = [grads[position] for position in self._positions]
        if not outputs:
            return given
        if self.device.type == "xla":
            if self._elsewhere:
                own.append(self._here(self._norm([grads[i] for i in self._elsewhere], "cpu")))
            return given | dict(zip(outputs, self._run_on_xla(own, given), strict=True))
        if own:
            given[_RAW_NORM] = self._norm(own, self.device)
        values: dict[Node, Any] = {
            node: given[name].reshape(()).to(evaluate.torch_dtype(node.kind, self._dtype))
            for name, node in inputs.items()
        }
        like = next(iter(given.values()))
        evaluate.run_on_torch(schedule(outputs.values(), values), values, like, self._dtype)
        return given | {name: values[node] for name, node in outputs.items()}

    def numbers(self, results: dict[str, Tensor]) -> list[Number]:
        """The values that go with `structure`."""
        return [
            float(results[name].item()) if slot is Slot.HOST else results[name]
            for name, slot in self.structure
        ]

    def _here(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and self.device.type == "xla":
            return xla_runtime.upload(tensor, self.device)
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def _norm(self, grads: list[Tensor], device: torch.device | str) -> Tensor:
        order = self._spec.norm_type or 2
        if order == 2 and self._dtype is torch.float32 and torch.device(device).type == "cuda":
            return _saturated(_norm_of_all(grads, order, torch.float64, device))
        total = _norm_of_all(grads, order, self._dtype, device)
        if order == 2 and total.dtype is torch.float32 and total.is_cpu and total.isinf():
            return _saturated(
                _norm_of_all(grads, order, torch.float64, device)
            )  # Squares overflow.
        return total

    def _run_on_xla(self, grads: list[Tensor], given: dict[str, Tensor]) -> list[Tensor]:
        tensors = [*given.values(), *grads]
        key = [(tensor.dtype, tensor.shape) for tensor in given.values()]
        if self._computation is None or self._computation[0] != key:
            types = tuple(map(xla_runtime.device_type, tensors))
            with xla_computation.lock:
                self._computation = key, _build(self._spec, tuple(given), types, self._dtype)
        return xla_runtime.call("xla::gradient_check", self._computation[1], tensors)


def _dtype_on_device(tensor: Tensor) -> torch.dtype:
    is_wide_on_xla = is_xla(tensor) and tensor.dtype is torch.float64
    return xla_runtime.device_type(tensor)[0] if is_wide_on_xla else tensor.dtype


def _saturated(norm: Tensor) -> Tensor:
    """As float32, and finite if it was."""
    return torch.where(norm.isinf(), norm, norm.clamp(max=torch.finfo(torch.float32).max)).float()


def _norm_of_all(
    grads: list[Tensor], order: float, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    norms = [torch.zeros(1, dtype=dtype, device=device)]
    alike: dict[object, list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.layout is not torch.strided:
            grad = grad.coalesce().values() if grad.is_sparse else grad.to_dense()
        if grad.numel():
            grad = grad.abs() if grad.is_complex() and order == math.inf else as_real(grad)
            alike[grad.device, grad.dtype, getattr(grad, "device_mesh", None)].append(grad)
    for tensors in alike.values():
        if is_plain(tensors[0]):
            found = torch.stack(torch._foreach_norm(tensors, order, dtype=dtype))
        else:
            # Each rank of a distributed tensor holds only its own part of the norm.
            parts = [torch.linalg.vector_norm(t, order, dtype=dtype) for t in tensors]
            found = torch.stack([getattr(x, "full_tensor", x.clone)() for x in parts])
        norms.append(found.to(device))
    total: Tensor = torch.linalg.vector_norm(torch.cat(norms), order)
    return total


@functools.cache
def _decision(spec: GateSpec) -> tuple[dict[str, Node], dict[str, Node]]:
    """The inputs and outputs of the scalar maths."""
    inputs: dict[str, Node] = {}

    def given(name: str, kind: Kind = Kind.FLOAT) -> Value:
        return Value(inputs.setdefault(name, leaf(name, None, kind, Level.DEVICE).node))

    outputs: dict[str, Value] = {}
    if spec.clip_norm_type:
        norm = given(_RAW_NORM)
        outputs[GRAD_NORM] = norm / given(GRAD_SCALE) if spec.has_grad_scale else norm
    if spec.skips:
        reasons = [given(FOUND_INF) != 0] if spec.has_found_inf else []
        reasons += [~is_finite(given(_RAW_NORM))] if spec.skip_nonfinite else []
        outputs[SKIP] = skip = functools.reduce(lambda a, b: a | b, reasons)
        outputs[SKIPPED] = given(SKIPPED, Kind.INT) + ops.where(skip, 1, 0)
    return inputs, {name: as_node(value) for name, value in outputs.items()}


@functools.lru_cache(maxsize=32)
def _build(
    spec: GateSpec,
    names: tuple[str, ...],
    types: tuple[xla_computation.TensorType, ...],
    dtype: torch.dtype,
) -> xla_runtime.Computation:
    builder = xla_runtime.Builder("xla_optim_gradient_check")
    op, lowering = builder.op, Lowering(builder, dtype, counter=torch.int32)
    parameters = [builder.parameter(*stored) for stored in types]
    given = {name: op("Reshape", x, sizes=[]) for name, x in zip(names, parameters, strict=False)}

    grads = list(zip(parameters, types, strict=True))[len(names) :]
    if grads:
        given[_RAW_NORM] = _lower_norm(builder, grads, spec.norm_type, dtype)

    inputs, outputs = _decision(spec)
    values = {n: Lowered(lowering.cast(given[name], n.kind), ()) for name, n in inputs.items()}
    lowering.run(schedule(outputs.values(), values), values)
    return builder.build(op("Tuple", *(values[node].op for node in outputs.values())))


def _lower_norm(
    builder: xla_runtime.Builder,
    grads: list[tuple[xla_runtime.Op, xla_computation.TensorType]],
    norm_type: float | None,
    dtype: torch.dtype,
) -> xla_runtime.Op:
    op = builder.op
    sizes = [(builder.convert(op("Abs", grad), dtype), len(shape)) for grad, (_, shape) in grads]

    def total(term: Any, *combine: Any) -> xla_runtime.Op:
        parts = [builder.reduce(term(size), *combine, range(rank)) for size, rank in sizes]  # type: ignore[call-arg]
        column = op("ConcatInDim", *(op("Reshape", x, sizes=[1]) for x in parts), dimension=0)
        return builder.reduce(column, *combine, [0])  # type: ignore[call-arg]

    if norm_type != 2:
        # XLA's Max may drop a NaN. As integers, magnitudes keep their order and NaN is the largest.
        bits = torch.int64 if dtype is torch.float64 else torch.int32
        return builder.bitcast(total(lambda x: builder.bitcast(x, bits), "Max", bits), dtype)
    # Where the squares overflow, those of scaled elements do not.
    down, up, largest, inf = (
        builder.constant(x, dtype) for x in (2.0**-80, 2.0**80, torch.finfo(dtype).max, math.inf)
    )
    plain = op("Sqrt", total(lambda x: op("Square", x), "Add", dtype))
    scaled = op("Sqrt", total(lambda x: op("Square", op("Mul", x, down)), "Add", dtype))
    large = op("Select", op("Lt", scaled, inf), op("Min", op("Mul", scaled, up), largest), scaled)
    return op("Select", op("Lt", plain, inf), plain, large)
