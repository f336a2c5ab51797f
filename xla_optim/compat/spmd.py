"""Shardings under torch_xla's SPMD mode."""

import re
from typing import Any

import numpy as np
from torch import Tensor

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
    if tensor.ndim != param.ndim or not is_sharded(param):
        return upload(tensor, param.device)
    from torch_xla.distributed import spmd

    tiles, device_ids = _parse_tiling(bindings()._get_xla_sharding_spec(param))
    axes = tuple(
        dim if size == param.shape[dim] and tiles[dim] > 1 else None
        for dim, size in enumerate(tensor.shape)
    )
    # Under SPMD `to` defers the transfer, so each device only ever receives its own shard.
    uploaded = tensor.to(param.device)
    spmd.mark_sharding(uploaded, spmd.Mesh(device_ids, tiles), axes)
    return uploaded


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
