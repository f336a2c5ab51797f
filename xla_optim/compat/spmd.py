"""Shardings under torch_xla's SPMD mode."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xla_optim import config
from xla_optim.compat.xla_runtime import bindings, is_pending


class Sharding(NamedTuple):
    op: Any  # torch_xla's OpSharding.
    tiles: tuple[int, ...]  # By dimension, and then how many devices hold each shard, if several.
    device_ids: tuple[int, ...]  # The device that holds each tile.


class Tiling(NamedTuple):
    tiles: tuple[int, ...]  # By dimension.
    devices: tuple[int, ...]  # For each tile in turn, those that hold it.

    def for_shape(self, shape: Sequence[int]) -> "Tiling":
        """For a tensor with fewer axes, or some of size 1. Their tiles become replicas."""
        grid = np.array(self.devices).reshape(*self.tiles, -1)
        is_alike = len(shape) == len(self.tiles)
        kept = [dim for dim, size in enumerate(shape) if size > 1 and (is_alike or dim == 0)]
        order = [*kept, *(dim for dim in range(grid.ndim) if dim not in kept)]
        tiles = tuple(self.tiles[dim] if dim in kept else 1 for dim in range(len(shape)))
        return Tiling(tiles, tuple(grid.transpose(order).ravel().tolist()))


def tiling_of(param: Tensor) -> Tiling:
    if is_sharded(param):
        own = _described(None, param)
        return Tiling(own.tiles[: param.ndim], own.device_ids)
    count = len(bindings()._xla_get_all_runtime_devices())
    return Tiling((1,) * param.ndim, tuple(range(count)))


def is_on() -> bool:
    import torch_xla.runtime

    return bool(torch_xla.runtime.is_spmd())


def is_sharded(tensor: Tensor) -> bool:
    return "devices=" in bindings()._get_xla_sharding_spec(tensor)


def is_known_whole(tensor: Tensor) -> bool:
    """A tensor that is still to be computed may yet turn out sharded."""
    return not (is_sharded(tensor) or is_pending([tensor]))


def is_one_host() -> bool:
    return bool(bindings()._xla_get_num_processes() == 1)


def sharding_like(
    param: Tensor, shape: Sequence[int], axes: Sequence[int | None] | None
) -> Sharding | None:
    """The sharding for state of this shape: `param`'s, along every dimension that they share.

    `axes` says which of the parameter's dimensions each of the state's is, if that is known.
    """
    if not is_sharded(param):
        return None
    own = _described(bindings()._get_xla_op_sharding(param), param)
    if shape == param.shape:
        return own
    # Smaller state stays whole on several hosts, where one alone could not read it, and under
    # Shardy, where a rebuilt mesh loses its order of devices.
    if not (axes and is_one_host()) or config.converts_to_shardy():
        return None
    split = tuple(axis if axis is not None and own.tiles[axis] > 1 else None for axis in axes)
    return _over(_mesh(own.device_ids, own.tiles), split, param.device)


def over_all_devices(ndim: int, device: torch.device, dim: int | None = None) -> Sharding:
    """One shard for each device along `dim`. Without that, each device has the whole tensor."""
    count = len(bindings()._xla_get_all_runtime_devices())  # Those of every host.
    axes = tuple(0 if each == dim else None for each in range(ndim))
    return _over(_mesh(tuple(range(count)), (count,)), axes, device)


def mark(tensor: Tensor, sharding: Any) -> Tensor:
    bindings()._xla_mark_sharding(tensor, sharding)
    return tensor


@functools.lru_cache(maxsize=256)
def _over(mesh: Any, axes: tuple[Any, ...], device: torch.device) -> Sharding:
    op = mesh.get_op_sharding(axes)
    # Only a tensor can tell a sharding's tiles.
    return _described(op, mark(torch.zeros((1,) * len(axes), device="cpu").to(device), op))


def _described(op: Any, tensor: Tensor) -> Sharding:
    """Reads `{devices=[2,2]0,1,2,3}`, or the same as a reshaped range: `[2,2]<=[2,2]T(1,0)`."""
    if not is_sharded(tensor):
        return Sharding(op, (), ())
    spec = bindings()._get_xla_sharding_spec(tensor)
    match = re.search(r"devices=\[(.+?)\](?:<=\[(.+?)\](?:T\((.+?)\))?|([\d,]+))", spec)
    if match is None:
        raise RuntimeError(f"Cannot shard optimizer state like a parameter sharded as {spec}")
    tiles, shape, order, listed = (
        tuple(map(int, text.split(","))) if text else () for text in match.groups()
    )
    counted = np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape)))
    return Sharding(op, tiles, listed or tuple(counted.ravel().tolist()))


class AxisSharding:
    """Shards state over some axes of a mesh, and keeps its parameter whole."""

    def __init__(self, mesh: Any, axis: str | int | tuple[str | int, ...]) -> None:
        if not hasattr(mesh, "get_op_sharding"):
            raise TypeError(
                f"Expected a torch_xla.distributed.spmd.Mesh, not {type(mesh).__name__}"
            )
        names, shape = tuple(mesh.axis_names or ()), mesh.mesh_shape
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        places = [names.index(x) if x in names else x for x in axes]
        if (
            not axes
            or len(set(places)) < len(axes)
            or any(x not in range(len(shape)) for x in places)
        ):
            known = names or tuple(range(len(shape)))
            raise ValueError(f"The mesh has no axis {axis!r}. It has {known}")
        self._mesh, self._axes = mesh, tuple(places) if len(places) > 1 else places[0]
        self._size = math.prod(shape[x] for x in places)

    def choose(self, param: Tensor, shape: Sequence[int]) -> Sharding | None:
        """The sharding of state of this shape: along the first dimension that divides."""
        # Unmarked, the parameter would take on the sharding of its update.
        mark(param, self._mesh.get_op_sharding((None,) * param.ndim))
        dim = next((d for d, size in enumerate(shape) if size and size % self._size == 0), None)
        if dim is None or self._size == 1:
            return None
        axes = tuple(self._axes if d == dim else None for d in range(len(shape)))
        return _over(self._mesh, axes, param.device)


def to_cpu(tensor: Tensor) -> Tensor:
    """Joins the shards on the host, which runs no program, unless another host has some."""
    from torch_xla.distributed.spmd import XLAShardedTensor

    if not is_sharded(tensor):
        return tensor.detach().cpu()
    bindings()._xla_wait_device_ops(devices=[])  # Shards cannot be read while a step is in flight.
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    found: dict[str, int] = {}
    for shard in XLAShardedTensor(tensor).local_shards:
        place = shard.indices if shard.indices is Ellipsis else tuple(shard.indices)
        whole[place], found[str(place)] = shard.unpadded_data, whole[place].numel()
    return whole if sum(found.values()) == whole.numel() else tensor.detach().cpu()


@functools.cache
def _mesh(device_ids: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    from torch_xla.distributed import spmd

    return spmd.Mesh(np.array(device_ids), shape)  # torch_xla keeps every mesh that it has seen.
