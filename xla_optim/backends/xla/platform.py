"""How tensors are made, moved and read on XLA, where every op is recorded and compiled."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.platform import WHOLE, Axes, Platform, Span
from xla_optim.backends.xla import packs, small_programs, state, tuning
from xla_optim.compat import checkpoint_planners, spmd, spmd_uploads, xla_runtime
from xla_optim.compat.tensors import is_xla, storage_id
from xla_optim.ir.graph import Node
from xla_optim.ir.primitives import Combine
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Number


class XlaPlatform(Platform):
    rank = 1
    has_graphs = False
    shares_checkpoints = False  # Loading copies the tensors, so that it can pack and shard them.
    address = staticmethod(storage_id)
    needs_integer_counts = staticmethod(xla_runtime.narrows_float32)
    may_pack = staticmethod(state.may_pack)
    place_scalars = staticmethod(state.upload_scalars)
    is_lazy = True
    duplicate = staticmethod(xla_runtime.duplicate)
    settle = staticmethod(xla_runtime.launch_if_pending)
    own_programs = staticmethod(xla_runtime.own_programs)

    def dtype_on_device(self, tensor: Tensor) -> torch.dtype:
        return xla_runtime.device_type(tensor)[0]

    def check(self, program: Program, grad: Tensor | None, label: str) -> None:
        if grad is not None and grad.layout is not torch.strided:
            raise RuntimeError(
                f"XLA does not support sparse gradients, and {label} has one. Build the "
                "embedding with sparse=False."
            )
        asked = program.storage.keys() - program.rule.wide_state
        wide = [
            key for key, dtype in program.storage.items() if key in asked and dtype is torch.float32
        ]
        if wide and program.param_dtype.itemsize < 4 and xla_runtime.narrows_float32():
            raise ValueError(
                f"The options ask for {wide[-1]!r} in float32, which XLA_USE_BF16 or "
                "XLA_DOWNCAST_BF16 turns into bfloat16. Unset it, and cast the model itself. In "
                'place of master_weights, rounding="stochastic" or "kahan" also works.'
            )

    def advice(self, owner: str, params: Sequence[Tensor], grads: Sequence[Any]) -> str | None:
        """`model.to("xla")` makes new parameters, and leaves the optimizer with the old ones."""
        on_cpu = [g for p, g in zip(params, grads, strict=True) if p.is_cpu and p.requires_grad]
        if not (xla_runtime.is_imported() and on_cpu and all(grad is None for grad in on_cpu)):
            return None
        return (
            f"None of the {len(on_cpu)} CPU parameters of {owner} has a gradient, so they are "
            "not being trained. If the model was moved to an XLA device after the optimizer was "
            "built, build the optimizer after model.to(device)."
        )

    def span(self, tensor: Tensor) -> Span:
        row = packs.row_of(tensor)  # There are no offsets or strides to tell other views apart.
        return (storage_id(tensor), *((row.place, row.place + 1) if row else WHOLE))

    # Drafts are made on the CPU and uploaded, so that the first step's graph is like later ones.

    def new_draft(
        self, param: Tensor, shape: Sequence[int], fill: Any, dtype: torch.dtype
    ) -> Tensor:
        return torch.full((), fill, dtype=dtype, device="cpu").expand(shape)  # It takes no memory.

    def draft_source(self, param: Tensor) -> Tensor:
        return param.detach().cpu()

    def draft_with(self, values: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype)

    def sharding_over(self, mesh: Any, axis: Any) -> spmd.AxisSharding:
        if not spmd.is_on():
            raise RuntimeError("shard_state needs SPMD: call torch_xla.runtime.use_spmd() first")
        return spmd.AxisSharding(mesh, axis)

    def place(
        self,
        draft: Tensor,
        param: Tensor,
        dtype: torch.dtype,
        sharding: spmd.AxisSharding | None,
        axes: Axes = None,
    ) -> Tensor:
        is_usable = (draft.device, draft.dtype) == (param.device, dtype)
        if not spmd.is_on():
            if is_usable:
                return draft
            return xla_runtime.upload(draft.detach().cpu().to(dtype), param.device)
        checkpoint_planners.save_repeated_shards()  # The model may be saved before the optimizer.
        if sharding is None or spmd.is_sharded(param):
            wanted = spmd.sharding_like(param, draft.shape, axes)
        else:
            self.settle([param, draft])
            wanted = sharding.choose(param, draft.shape)
        if is_usable and not (wanted and wanted.tiles and spmd.is_known_whole(draft)):
            return draft
        self.settle([draft])
        return spmd_uploads.send(draft, param.device, dtype, wanted)

    def transfer(self, tensor: Tensor, device: torch.device) -> Tensor:
        return xla_runtime.upload(tensor, device) if tensor.is_cpu else tensor.to(device)

    def copy_into(self, targets: list[Tensor], values: list[Tensor]) -> None:
        for target, value in zip(targets, values, strict=True):
            target.copy_(self.duplicate(value.detach().to(target.device)))

    def fetch(self, tensors: list[Tensor]) -> list[Tensor]:
        self.make_readable(tensors)
        self.settle(tensors)
        return [tensor.detach() for tensor in xla_runtime.download(tensors)]

    def copy_for_loading(self, tensors: list[Tensor], params: list[Tensor]) -> Iterator[Tensor]:
        self.make_readable(tensors)
        self.settle(tensors)
        if spmd.is_on():
            # Fetching a sharded tensor is a collective. A copy on the device keeps its sharding.
            ready = {
                index: self.duplicate(tensor)
                for index, (tensor, param) in enumerate(zip(tensors, params, strict=True))
                if is_xla(param) and spmd.is_sharded(tensor)
            }
            self.settle(list(ready.values()))
        else:
            small = {i: x for i, x in enumerate(tensors) if x.numel() <= tuning.SHORT_ROW_ELEMENTS}
            ready = dict(zip(small, self.fetch(list(small.values())), strict=True))
        for index, tensor in enumerate(tensors):
            if index in ready:
                yield ready.pop(index)
            elif spmd.is_on() and is_xla(params[index]) and spmd_uploads.is_large(tensor):
                yield spmd_uploads.send(tensor, params[index].device, tensor.dtype, None)
            else:
                yield spmd.to_cpu(tensor)

    @torch.inference_mode(False)
    def make_readable(self, tensors: list[Tensor]) -> None:
        packs.compute_rows([tensor for tensor in tensors if type(tensor) is Tensor])

    def for_saving(self, state: dict[Any, Any], param: Tensor) -> dict[Any, Any]:
        if spmd.is_on():  # Shards cannot be read from a tensor that is still to be computed.
            self.settle([x for x in state.values() if isinstance(x, Tensor) and is_xla(x)])
        return state

    def flattened(self, tensor: Tensor) -> Tensor:
        """On the device, the view would become an output of the next training graph."""
        return tensor if spmd.is_on() else self.fetch([tensor])[0].reshape(-1)

    def mend_planners(self, names: checkpoint_planners.Names) -> None:
        super().mend_planners(names)
        if spmd.is_on():
            checkpoint_planners.save_repeated_shards()
            checkpoint_planners.load_whole(names, under_spmd=True)

    def launching(self, device: torch.device, *, compiling: bool) -> AbstractContextManager[None]:
        """Under torch.compile and in eager mode, nobody will call `torch_xla.sync()`."""
        if compiling or xla_runtime.is_eager():
            return xla_runtime.one_execution(device)
        return contextlib.nullcontext()

    def overwrite(self, old: Tensor, new: Tensor) -> Tensor:
        return new

    def evaluate(
        self,
        outputs: tuple[Node, ...],
        inputs: Mapping[Node, Number],
        device: torch.device,
        dtype: torch.dtype,
    ) -> list[Tensor]:
        return small_programs.evaluate(outputs, inputs, device, dtype)

    def total(self, combine: Combine, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return small_programs.total(combine, list(tensors), dtype)
