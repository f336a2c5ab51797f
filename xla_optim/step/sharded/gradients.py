"""Gives gradients the layouts of their parameters, and measures them through their shards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.platforms import platform_of
from xla_optim.compat import dtensors
from xla_optim.compat.dtensors import Layout, is_dtensor, local_of, mesh_of, placements_of
from xla_optim.ir.graph import Total
from xla_optim.ir.primitives import Combine
from xla_optim.step.sharded import totals


def aligned(grads: list[Any], params: Sequence[Tensor]) -> list[Any]:
    """The list itself if each gradient is laid out like its parameter."""
    kind = dtensors.kind()
    places = [i for i, grad in enumerate(grads) if type(grad) is kind and type(params[i]) is kind]
    wanted = {i: placements_of(params[i]) for i in places}
    return _moved(grads, {i: x for i, x in wanted.items() if placements_of(grads[i]) != x})


def _moved(tensors: list[Any], wanted: dict[int, tuple[Any, ...]]) -> list[Any]:
    """Those that only lack a sum over some ranks share one collective."""
    if not wanted:
        return tensors
    result, sums = list(tensors), defaultdict(list)
    for i, placements in wanted.items():
        tensor = tensors[i]
        pairs = list(enumerate(zip(placements_of(tensor), placements, strict=True)))
        changes = [(dim, old, new) for dim, (old, new) in pairs if old != new]
        if all(_is_a_summand(old) and new.is_replicate() for _, old, new in changes):
            dims = tuple(dim for dim, _, _ in changes)
            sums[mesh_of(tensor), dims, tensor.dtype, tensor.device].append(i)
        else:
            result[i] = tensor.redistribute(placements=placements)
    for (mesh, dims, _, _), places in sums.items():
        shards = [local_of(tensors[i]).detach() for i in places]
        joined = torch.cat([shard.reshape(-1) for shard in shards])
        dtensors.all_reduce(joined, mesh, dims)
        parts = joined.split([shard.numel() for shard in shards])
        for i, shard, part in zip(places, shards, parts, strict=True):
            result[i] = Layout(mesh, wanted[i]).wrap(part.view(shard.shape), tensors[i].shape)
    return result


def _is_a_summand(placement: Any) -> bool:
    return type(placement).__name__ == "Partial" and placement.reduce_op == "sum"


def can_measure(tensors: Sequence[Tensor], order: float) -> bool:
    """Whether some are DTensors, and all are known to work through their shards."""
    if order not in (2, math.inf) or dtensors.kind() not in map(type, tensors):
        return False
    shards = list(map(dtensors.local, tensors))
    layouts = {(mesh_of(x), placements_of(x)) for x in tensors if is_dtensor(x)}
    return (
        all(type(x) is Tensor and x.is_floating_point() and not x.is_sparse for x in shards)
        and not any(platform_of(x.device).is_lazy for x in shards)
        and all(mesh.get_coordinate() is not None for mesh, _ in layouts)
        and all(
            _is_a_summand(x) or x.is_replicate() or hasattr(x, "dim")
            for _, placements in layouts
            for x in placements
        )
    )


@torch.no_grad()
def total_norm(tensors: list[Tensor], order: float) -> Tensor:
    """As torch's, it is a replicated DTensor."""
    from torch.distributed.tensor import Replicate

    found: dict[Any, list[int]] = defaultdict(list)
    for i, x in enumerate(tensors):
        layout = (mesh_of(x), placements_of(x)) if is_dtensor(x) else (None, ())
        found[(*layout, x.device)].append(i)
    summed = {
        i: tuple(Replicate() if _is_a_summand(x) else x for x in placements)
        for (_, placements, _), places in found.items()
        if any(map(_is_a_summand, placements))
        for i in places
    }
    shards = list(map(dtensors.local, _moved(tensors, summed)))
    total = Total("norm", Combine.NORM if order == 2 else Combine.LARGEST)
    platform = platform_of(tensors[0].device)
    dtypes = {x.dtype for x in shards}
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    shares, parts = [], []
    for (mesh, placements, _), places in found.items():
        value = platform.total(total.combine, [shards[i] for i in places], dtype)
        if mesh is None:
            parts.append(value)
        else:
            shares.append(totals.Share(total, value, mesh, Layout(mesh, placements).cutting()))
    parts += [value for _, value in totals.completed(shares)]
    if len(parts) > 1:
        parts = [platform.total(total.combine, [x.to(parts[0].device) for x in parts], dtype)]
    norm, mesh = parts[0].to(dtypes.pop() if len(dtypes) == 1 else dtype), shares[0].mesh
    return Layout(mesh, (Replicate(),) * mesh.ndim).wrap(norm, ())


@torch.no_grad()
def scale_to(grads: list[Tensor], limit: float, norm: Tensor) -> None:
    factor = (limit / (dtensors.local(norm) + 1e-6)).clamp(max=1)
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for shard in map(dtensors.local, grads):
        by_device[shard.device].append(shard)
    for device, shards in by_device.items():
        torch._foreach_mul_(shards, factor.to(device))
