"""Puts tensors on the devices under SPMD, with as little as possible on the host.

torch_xla stages a copy of each device's shard, and all of them at once. So a large tensor whose
shards repeat is filled in on the devices, or sent once and laid out there.
"""

import math

import numpy as np
import torch
from torch import Tensor

from xla_optim.compat import spmd, xla_runtime
from xla_optim.compat.spmd import Sharding


def is_large(tensor: Tensor) -> bool:
    """For a small tensor, a copy for each device costs less than compiling a program."""
    return tensor.numel() > 2**14


def send(
    tensor: Tensor, device: torch.device, dtype: torch.dtype, sharding: Sharding | None
) -> Tensor:
    """A copy with this dtype and sharding. With None it is replicated."""
    tensor = tensor.detach()
    if is_large(tensor) and tensor.is_floating_point() and not _is_narrowed(tensor.dtype):
        with xla_runtime.lazily():
            if (made := _on_devices(tensor, device, dtype, sharding)) is not None:
                spmd.mark(made, (sharding or spmd.over_all_devices(made.ndim, device)).op)
                xla_runtime.compute([made])
                return made
    if sharding is None:
        return xla_runtime.upload(tensor.cpu().to(dtype), device)
    return _upload(tensor.cpu(), device, dtype, sharding)


def _on_devices(
    tensor: Tensor, device: torch.device, dtype: torch.dtype, sharding: Sharding | None
) -> Tensor | None:
    """A copy that the devices are still to compute, or None if a plain upload is better."""
    if sharding and any(size % n for size, n in zip(tensor.shape, sharding.tiles, strict=False)):
        return None  # XLA would replicate the result rather than give it uneven shards.
    if tensor.device != device:
        if not tensor.is_cpu:
            return None
        is_constant, copies = not any(tensor.stride()), _host_copies(tensor, sharding)
        if is_constant and copies > 1:
            number = xla_runtime.upload(tensor[(0,) * tensor.ndim].to(dtype), device)
            return number.repeat(tensor.shape)
        if copies > 2 and spmd.is_one_host():  # Among hosts, loading must not need a collective.
            spread = spmd.over_all_devices(tensor.ndim, device, int(np.argmax(tensor.shape)))
            parts = xla_runtime.duplicate(_upload(tensor, device, tensor.dtype, spread))
            # Gathered first, or XLA complains that it cannot go from one sharding to the other.
            tensor = spmd.mark(parts, spmd.over_all_devices(tensor.ndim, device).op)
        elif sharding is None or tensor.dtype is dtype:
            return None
        else:
            tensor = _upload(tensor, device, tensor.dtype, sharding)
    return xla_runtime.duplicate(tensor).to(dtype)


def _host_copies(tensor: Tensor, sharding: Sharding | None) -> float:
    """How many times its own size an upload would hold on the host."""
    devices = len(xla_runtime.bindings()._xla_get_runtime_devices())
    if sharding is None or not sharding.tiles:
        return devices
    return devices / math.prod(sharding.tiles[: tensor.ndim])


def _is_narrowed(dtype: torch.dtype) -> bool:
    return xla_runtime.device_type(torch.zeros((), dtype=dtype, device="cpu"))[0] != dtype


def _upload(tensor: Tensor, device: torch.device, dtype: torch.dtype, sharding: Sharding) -> Tensor:
    """Hands over this host's shards, so that the whole tensor is never copied."""
    # A tensor made from shards would report the dtype to which the device narrows it.
    if not (sharding.tiles and tensor.numel()) or _is_narrowed(dtype):
        return spmd.mark(tensor.to(dtype).to(device), sharding.op)  # `to` defers the transfer.
    shape = [-(-size // n) for size, n in zip(tensor.shape, sharding.tiles, strict=False)]
    tile_of = dict(zip(sharding.device_ids, np.ndindex(*sharding.tiles), strict=True))
    names = xla_runtime.bindings()._xla_get_runtime_devices()
    tiles = [tile_of[int(name.split(":")[1])][: tensor.ndim] for name in names]
    shards = {tile: _shard(tensor, tile, shape, dtype) for tile in set(tiles)}
    from_shards = xla_runtime.bindings()._global_tensor_from_cpu_shards
    uploaded: Tensor = from_shards([shards[tile] for tile in tiles], sharding.op, tensor.shape)
    return uploaded


def _shard(tensor: Tensor, tile: tuple[int, ...], shape: list[int], dtype: torch.dtype) -> Tensor:
    """One tile of the tensor, as a view where possible. A tile at an uneven end is padded."""
    if not any(tensor.stride()):
        return tensor[(0,) * tensor.ndim].to(dtype).expand(shape)
    part = tensor[tuple(slice(i * n, i * n + n) for i, n in zip(tile, shape, strict=True))]
    if list(part.shape) == shape:
        return part.to(dtype)
    padded = part.new_zeros(shape, dtype=dtype)
    padded[tuple(map(slice, part.shape))] = part
    return padded
