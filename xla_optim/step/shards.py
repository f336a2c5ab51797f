"""Notices when the optimizer holds only this replica's share of the model."""

import sys
import types
from collections.abc import Sequence

from xla_optim.backends.batch import Batch
from xla_optim.ir.primitives import Combine

# XlaFullyShardedDataParallel and torch's first FSDP mark the flat shards that they hand over.
_FSDP_MARKS = ("_is_sharded", "_is_flat_param", "_fsdp_flattened")


def constructing_wrapper() -> str | None:
    """The module of the ZeRO wrapper that is building this optimizer, if one is.

    ZeRO's shards are ordinary parameters, so only the call stack tells.
    """
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        module: str = frame.f_globals.get("__name__") or ""
        if module.endswith(".zero_redundancy_optimizer"):
            return module
        frame = frame.f_back
    return None


def check(owner: str, wrapper: str | None, batches: Sequence[Batch]) -> None:
    for batch in batches:
        marked = any(getattr(m.param, mark, False) for m in batch.members for mark in _FSDP_MARKS)
        split = any(getattr(m.param, "tensor_model_parallel", False) for m in batch.members)
        is_accepted = batch.program.options.get("per_shard")
        totals = [total for phase in batch.program.measures.values() for total in phase.totals]
        has_sums = any(total.combine is Combine.SUM for total in totals)
        has_norms = any(total.combine is not Combine.SUM for total in totals)
        if (marked or split or wrapper) and has_sums and not is_accepted:
            raise ValueError(
                f"{owner} sums over all parameters, but it is given only a shard of them, so each "
                "replica would find its own sums. Shard with SPMD or FSDP2, or pass per_shard=True "
                "to accept that."
            )
        if split and has_norms:
            raise ValueError(
                f"{owner} has parameters marked tensor_model_parallel, so it sees only a shard of "
                "the gradients, and max_grad_norm and skip_nonfinite would decide differently on "
                "each rank. Clip with your library's own function, and pass step() a found_inf "
                "that is reduced over all ranks."
            )
        cause = f"{'FSDP' if marked else 'ZeroRedundancyOptimizer'} gives {owner} only a shard"
        if (marked or wrapper) and has_norms:
            raise ValueError(
                f"{cause} of the gradients, so max_grad_norm and skip_nonfinite would decide "
                "differently on each replica. Clip with the wrapper's own clip_grad_norm_ or "
                "grad_clipping, and pass step() a found_inf that is reduced over all replicas."
            )
        # torch's own ZeRO shares out whole tensors, which suits any rule.
        is_sliced = marked or split or (wrapper or "").startswith("torch_xla.")
        if is_sliced and not (batch.program.elementwise or is_accepted):
            cause = f"Tensor parallelism gives {owner} only a shard" if split else cause
            raise ValueError(
                f"{cause} of each parameter, so it would take its norms and matrix products per "
                "shard, which is another algorithm. Shard with SPMD or FSDP2, which keep tensors "
                "whole, or pass per_shard=True to accept that."
            )
