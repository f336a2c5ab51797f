"""How tensors are made, moved and read on a kind of device. This class serves CPU and CUDA."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch
from xla_optim.compat import checkpoint_planners
from xla_optim.compat.tensors import as_real, bytes_spanned, is_plain, storage_id
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Node, schedule
from xla_optim.ir.primitives import Combine
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Number

Span = tuple[object, int, int]  # The memory that a tensor lies in, and from where to where.
Axes = tuple[int | None, ...] | None  # Which of the parameter's dimensions each of a state's is.
WHOLE = (0, 2**63)


class Platform:
    is_lazy = False
    """Whether its ops are traced, and its tensors have no memory that we could use."""
    rank = 0
    """Totals are gathered on the device of the highest rank."""
    has_graphs = True
    """Whether `capturable` and `fused` ask for counts on the device."""
    shares_checkpoints = True
    """Whether loading keeps a checkpoint's tensors, as torch does."""
    address: Callable[[Tensor], int] = staticmethod(Tensor.data_ptr)

    def dtype_on_device(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype

    def needs_integer_counts(self) -> bool:
        return False

    def replays_steps(self, device: torch.device) -> bool:
        """Whether a script may record a step in a CUDA graph."""
        return device.type == "cuda"

    def is_capturing(self, device: torch.device) -> bool:
        """Whether a CUDA graph is being recorded, which rules out copies from the host."""
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def check(self, program: Program, grad: Tensor | None, label: str) -> None:
        """Raise if the device cannot take this."""

    def advice(self, owner: str, params: Sequence[Tensor], grads: Sequence[Any]) -> str | None:
        """A warning about a first step that is probably a mistake."""
        return None

    def span(self, tensor: Tensor) -> Span:
        (first, last), start = bytes_spanned(tensor), tensor.data_ptr()
        return storage_id(tensor) if tensor.is_meta else tensor.device, start, start + last - first

    # State is made and converted as drafts, which `place` then puts on the device.

    def new_draft(
        self, param: Tensor, shape: Sequence[int], fill: Any, dtype: torch.dtype
    ) -> Tensor:
        if shape == param.shape:
            return torch.full_like(param.detach(), fill, dtype=dtype)
        return param.detach().new_full(shape, fill, dtype=dtype)

    def draft_source(self, param: Tensor) -> Tensor:
        """The parameter, where drafts are made."""
        return param.detach()

    def draft_with(self, values: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
        """Laid out as any new state is, whatever strides an expression gave the values."""
        return self.new_draft(param, values.shape, 0, dtype).copy_(values)

    def sharding_over(self, mesh: Any, axis: Any) -> Any:
        raise RuntimeError("shard_state needs parameters on XLA, under torch_xla's SPMD mode")

    def may_pack(self, batch: Batch, param: Tensor) -> bool:
        """Whether its drafts should wait for the back end, which may store several as one."""
        return False

    def place(
        self, draft: Tensor, param: Tensor, dtype: torch.dtype, sharding: Any, axes: Axes = None
    ) -> Tensor:
        """`draft` itself if a step can use it."""
        return draft.to(param.device, dtype)

    def place_scalars(self, batch: Batch, column: Tensor) -> list[Tensor]:
        return [number.to(batch.device, copy=True) for number in column.unbind()]

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def duplicate(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def copy_into(self, targets: list[Tensor], values: list[Tensor]) -> None:
        for target, value in zip(targets, values, strict=True):
            if value is not target:
                target.copy_(value)

    def fetch(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors' values on the CPU."""
        return [tensor.detach().cpu() for tensor in tensors]

    def copy_for_loading(self, tensors: list[Tensor], params: list[Tensor]) -> Iterator[Tensor]:
        """Drafts, for these parameters, from a checkpoint's tensors on this kind of device.

        A large one is made only when it is asked for.
        """
        return iter(tensors)

    def make_readable(self, tensors: list[Tensor]) -> None:
        """Prepares state for being read entry by entry."""

    def for_saving(self, state: dict[Any, Any], param: Tensor) -> dict[Any, Any]:
        return state

    def flattened(self, tensor: Tensor) -> Tensor:
        """For a state dict. A sharded tensor keeps its shape."""
        return tensor.reshape(-1) if is_plain(tensor) else tensor

    def mend_planners(self, names: checkpoint_planners.Names) -> None:
        """Has torch.distributed.checkpoint keep all of the state."""
        checkpoint_planners.load_whole(names, under_spmd=False)

    def settle(self, tensors: list[Tensor]) -> None:
        """Runs whatever is recorded for these tensors but not launched."""

    def own_programs(self) -> AbstractContextManager[None]:
        """A context around work of ours that is no part of training."""
        return contextlib.nullcontext()

    def launching(self, device: torch.device, *, compiling: bool) -> AbstractContextManager[None]:
        """A context around a step."""
        return contextlib.nullcontext()

    def overwrite(self, old: Tensor, new: Tensor) -> Tensor:
        return old.copy_(new)  # In place, for CUDA graphs.

    def evaluate(
        self,
        outputs: tuple[Node, ...],
        inputs: Mapping[Node, Number],
        device: torch.device,
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """Computes numbers that belong to no parameter, such as a group's state."""
        values: dict[Node, Any] = {}
        for node, number in inputs.items():
            kind = interpreter.torch_dtype(node.kind, dtype)
            if isinstance(number, Tensor):
                values[node] = number.reshape(()).to(device, kind)
            else:
                values[node] = torch.full((), number, dtype=kind, device=device)
        like = torch.empty((), device=device)
        interpreter.run_on_torch(schedule(outputs, values), values, like, dtype)
        return [values[node] for node in outputs]

    def total(self, combine: Combine, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Joins all elements of tensors that are on one device."""
        narrow = combine is Combine.NORM and dtype is torch.float32
        if not (narrow and tensors[0].is_cuda):
            found = _join(combine, tensors, dtype)
            if not (narrow and type(found) is Tensor and found.is_cpu and math.isinf(found)):
                return found
        # The squares of finite numbers may overflow float32.
        wide = _join(combine, tensors, torch.float64)
        return torch.where(wide == math.inf, wide, wide.clamp(max=torch.finfo(dtype).max)).to(dtype)


def _join(combine: Combine, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    order = math.inf if combine is Combine.LARGEST else 2
    alike: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.to_dense()
        if tensor.is_complex():
            tensor = tensor.abs() if combine is Combine.LARGEST else as_real(tensor)
        if tensor.numel():
            alike[tensor.dtype, getattr(tensor, "device_mesh", None)].append(tensor)
    parts: list[Tensor] = []
    for some in alike.values():
        if some[1:] and is_plain(some[0]) and combine is not Combine.SUM:
            parts += torch._foreach_norm(some, order, dtype=dtype)
            continue
        for tensor in some:
            is_sum = combine is Combine.SUM
            part = (
                tensor.sum(dtype=dtype)
                if is_sum
                else torch.linalg.vector_norm(tensor, order, dtype=dtype)
            )
            # Each rank of a distributed tensor holds only its own part.
            parts.append(part.full_tensor() if hasattr(part, "full_tensor") else part)
    if not parts:
        return torch.zeros((), dtype=dtype, device=tensors[0].device)
    if not parts[1:]:
        return parts[0]
    column = torch.stack(parts)
    return column.sum() if combine is Combine.SUM else torch.linalg.vector_norm(column, order)
