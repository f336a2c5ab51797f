"""Shardings under torch_xla's SPMD mode."""

import functools
import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim import config
from xla_optim.compat.xla_runtime import bindings, is_pending, upload


def is_on() -> bool:
    import torch_xla.runtime

    return bool(torch_xla.runtime.is_spmd())


def is_sharded(tensor: Tensor) -> bool:
    return "devices=" in bindings()._get_xla_sharding_spec(tensor)


def lacks_sharding(tensor: Tensor, param: Tensor) -> bool:
    """Whether `param` is sharded, and state of its shape is known not to be."""
    if not (is_on() and tensor.shape == param.shape and is_sharded(param)):
        return False
    return not (is_sharded(tensor) or is_pending([tensor]))


def upload_like(tensor: Tensor, param: Tensor) -> Tensor:
    """A CPU tensor on `param`'s device, sharded like it along every dimension that they share."""
    is_alike = tensor.shape == param.shape
    if not (
        is_sharded(param) and (is_alike or (tensor.ndim == param.ndim and _can_shard_factors()))
    ):
        return upload(tensor, param.device)
    if is_alike:
        return upload_sharded(tensor, param.device, bindings()._get_xla_op_sharding(param))
    tiles, device_ids = _parse_tiling(bindings()._get_xla_sharding_spec(param))
    axes = tuple(
        dim if size == param.shape[dim] and tiles[dim] > 1 else None
        for dim, size in enumerate(tensor.shape)
    )
    return upload_sharded(
        tensor, param.device, _mesh(tuple(device_ids), tiles).get_op_sharding(axes)
    )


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

    def apply(self, state: Tensor, param: Tensor) -> Tensor:
        """On the device, sharded along its first dimension that divides."""
        dim = next(
            (d for d, size in enumerate(state.shape) if size and size % self._size == 0), None
        )
        # Unmarked, the parameter would take on the sharding of its update.
        bindings()._xla_mark_sharding(param, self._mesh.get_op_sharding((None,) * param.ndim))
        is_uploaded = state.device == param.device
        if dim is None or self._size == 1 or (is_uploaded and is_sharded(state)):
            return state if is_uploaded else upload(state, param.device)
        spec = tuple(self._axes if d == dim else None for d in range(state.ndim))
        return upload_sharded(state.cpu(), param.device, self._mesh.get_op_sharding(spec))


def upload_sharded(tensor: Tensor, device: torch.device, sharding: Any) -> Tensor:
    # Under SPMD `to` defers the transfer, so each device only ever receives its own shard.
    uploaded = tensor.detach().to(device)
    bindings()._xla_mark_sharding(uploaded, sharding)
    return uploaded


def is_partly_replicated(tensor: Tensor) -> bool:
    return "last_tile_dim_replicate" in bindings()._get_xla_sharding_spec(tensor)


def assemble(tensor: Tensor) -> Tensor | None:
    """It on the CPU, from this host's shards, with no program. None if some are elsewhere."""
    from torch_xla.distributed.spmd import XLAShardedTensor

    bindings()._xla_wait_device_ops(devices=[])  # Shards cannot be read while a step is in flight.
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    missing = torch.ones_like(whole, dtype=torch.bool)
    for shard in XLAShardedTensor(tensor).local_shards:
        place = shard.indices if shard.indices is Ellipsis else tuple(shard.indices)
        whole[place], missing[place] = shard.unpadded_data, False
    return None if missing.any() else whole


def to_cpu(tensor: Tensor) -> Tensor:
    whole = assemble(tensor) if is_sharded(tensor) else None
    return tensor.detach().cpu() if whole is None else whole


def _can_shard_factors() -> bool:
    """They are small. On several hosts they could not be saved without a collective, and under
    Shardy a rebuilt mesh loses its order of devices.
    """
    return bindings()._xla_get_num_processes() == 1 and not config.converts_to_shardy()


@functools.cache
def _mesh(device_ids: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    from torch_xla.distributed import spmd

    return spmd.Mesh(np.array(device_ids), shape)  # torch_xla keeps every mesh that it has seen.


def _parse_tiling(spec: str) -> tuple[tuple[int, ...], "np.ndarray[Any, Any]"]:
    """Reads `{devices=[2,2]0,1,2,3}`, or the same as a reshaped range: `[2,2]<=[2,2]T(1,0)`."""
    match = re.search(r"devices=\[(.+?)\](?:<=\[(.+?)\](?:T\((.+?)\))?|([\d,]+))", spec)
    if match is None:
        raise RuntimeError(f"Cannot shard optimizer state like a parameter sharded as {spec}")
    tiles, shape, order, listed = (
        tuple(map(int, text.split(","))) if text else () for text in match.groups()
    )
    if listed:
        return tiles, np.array(listed)
    return tiles, np.arange(np.prod(shape)).reshape(shape).transpose(
        order or range(len(shape))
    ).ravel()
