"""A DTensor as a local tensor with a layout. Importing this module starts nothing."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xla_optim.compat.tensors import is_xla

Labels: TypeAlias = tuple[int | None, ...]  # Which of the parameter's axes each dimension follows.
Box: TypeAlias = tuple[range, ...]  # For each axis, the part that this rank holds.

local_of: Callable[[Any], Tensor] = operator.attrgetter("_local_tensor")
placements_of: Callable[[Any], tuple[Any, ...]] = operator.attrgetter("_spec.placements")
mesh_of: Callable[[Any], Any] = operator.attrgetter("_spec.mesh")


def kind() -> Any:
    """The class, or None if nobody has imported it."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return type(value) is kind()


def local(tensor: Any) -> Any:
    return local_of(tensor) if is_dtensor(tensor) else tensor


def is_whole(tensor: Any) -> bool:
    return not is_dtensor(tensor) or all(x.is_replicate() for x in placements_of(tensor))


class Layout(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout | None":
        """None unless it is a DTensor of which this rank holds one box, as an ordinary tensor."""
        if not is_dtensor(tensor) or mesh_of(tensor).get_coordinate() is None:
            return None
        layout, own = cls(mesh_of(tensor), tuple(placements_of(tensor))), local_of(tensor)
        is_ordinary = type(own) in (Tensor, torch.nn.Parameter) and own.layout is torch.strided
        if not is_ordinary or is_xla(own) or _cutting_order(layout) is None:
            return None
        return layout if tuple(map(len, layout.box(tensor.shape))) == own.shape else None

    def box(self, shape: Sequence[int], place: Sequence[int] | None = None) -> Box:
        """This rank's, or that of the rank at another place in the mesh."""
        return _box(self, tuple(shape), tuple(place or self.mesh.get_coordinate()))

    def cutting(self, axes: Collection[int | None] | None = None) -> tuple[int, ...]:
        """The mesh's dimensions that cut any of these axes, or any at all."""
        return tuple(
            dim
            for dim, placement in enumerate(self.placements)
            if hasattr(placement, "dim")
            and self.mesh.size(dim) > 1
            and (axes is None or placement.dim in axes)
        )

    def following(self, labels: Labels) -> "Layout":
        """The layout of a tensor that has only some of the axes."""
        from torch.distributed.tensor import Replicate

        def moved(placement: Any) -> Any:
            if getattr(placement, "dim", -1) not in labels:
                return Replicate()
            factor = getattr(placement, "split_factor", None)
            keywords = {"split_factor": factor} if factor else {}
            return type(placement)(labels.index(placement.dim), **keywords)

        return Layout(self.mesh, tuple(map(moved, self.placements)))

    def wrap(self, own: Tensor, shape: Sequence[int]) -> Tensor:
        """Unlike `from_local`, this leaves an offloaded shard on its device."""
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        whole = torch.empty(tuple(shape), device="meta")
        meta = TensorMeta(whole.shape, whole.stride(), own.dtype)
        wrapped: Tensor = kind()(own, DTensorSpec(*self, meta), requires_grad=False)
        return wrapped

    def impose(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The tensor itself if it is laid out like this, and otherwise a copy that is."""
        if is_dtensor(tensor):
            if (mesh_of(tensor), tuple(placements_of(tensor))) == self:
                return tensor
            tensor = local_of(tensor) if is_whole(tensor) else tensor.full_tensor()  # type: ignore[attr-defined]
        own = cut(tensor.detach(), self.box(tensor.shape))
        return self.wrap(own.to(device, copy=True).contiguous(), tensor.shape)


def cut(whole: Tensor, box: Box) -> Tensor:
    return whole[tuple(slice(part.start, part.stop) for part in box)]


@functools.lru_cache(maxsize=256)
def _cutting_order(layout: Layout) -> list[int] | None:
    """FSDP2 marks its cut as strided where tensor parallelism has cut the same axis first."""
    strided, plain = list[int](), list[int]()
    for dim, placement in enumerate(layout.placements):
        name = type(placement).__name__
        if name == "_StridedShard":
            later = enumerate(layout.placements[dim + 1 :], dim + 1)
            sizes = [
                layout.mesh.size(i) for i, x in later if getattr(x, "dim", -1) == placement.dim
            ]
            if strided or placement.split_factor != math.prod(sizes):
                return None
            strided.append(dim)
        elif name == "Shard" and placement.dim >= 0:
            plain.append(dim)
        elif name != "Replicate":
            return None
    return plain + strided


@functools.lru_cache(maxsize=2**16)
def _box(layout: Layout, shape: tuple[int, ...], place: tuple[int, ...]) -> Box:
    box = list(map(range, shape))
    for dim in _cutting_order(layout) or ():
        axis = layout.placements[dim].dim
        length = -(-len(box[axis]) // layout.mesh.size(dim))
        box[axis] = box[axis][place[dim] * length : (place[dim] + 1) * length]
    return tuple(box)


def groups_over(mesh: Any, dims: Sequence[int]) -> list[Any]:
    """Process groups over which collectives, one after the other, span these dimensions."""
    if len(dims) > 1 and math.prod(map(mesh.size, dims)) == torch.distributed.get_world_size():
        return [None]
    return [mesh.get_group(dim) for dim in dims]


def places_in(group: Any, mesh: Any) -> list[tuple[int, ...]]:
    """Where each rank of the process group lies in the mesh."""
    grid = np.array(mesh.mesh.tolist())
    places = {int(rank): place for place, rank in np.ndenumerate(grid)}
    ranks = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
    return [places[rank] for rank in ranks]


def all_reduce(tensor: Tensor, mesh: Any, dims: Sequence[int], how: str = "SUM") -> None:
    """In place. An offloaded tensor travels through the mesh's device."""
    sent = tensor if tensor.device.type == mesh.device_type else tensor.to(mesh.device_type)
    for group in groups_over(mesh, dims):
        torch.distributed.all_reduce(sent, getattr(torch.distributed.ReduceOp, how), group)
    if sent is not tensor:
        tensor.copy_(sent)


def drop_gathered_copies(params: Sequence[Tensor]) -> None:
    """After a forward pass with no backward, FSDP2's root goes on using the weights it gathered."""
    states = sys.modules.get("torch.distributed._composable_state")
    if states is None or kind() not in map(type, params):
        return
    ids = set(map(id, params))
    for module in list(states._module_state_mapping):
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", [getattr(state, "_fsdp_param_group", None)])
        if any(id(x.sharded_param) in ids for group in groups if group for x in group.fsdp_params):
            module.reshard()
