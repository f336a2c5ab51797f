"""What a step may do while a CUDA graph records it, and what must outlive that step."""

from collections import deque
from collections.abc import Mapping, Sequence

from torch import Tensor

from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.platforms import platform_of
from xla_optim.ir.program import Program
from xla_optim.step.plan import Plan
from xla_optim.transforms.noise import ROUNDING_STEP

_NOT_CAPTURABLE = "A CUDA graph is capturing {}.step(), which needs capturable=True"
_STEP_FIRST = (
    "Take one ordinary {}.step() before capturing it in a CUDA graph, and again after changing "
    "its state, its groups or which parameters have gradients"
)


class CudaGraphs:
    """We cannot tell when a graph is deleted, so what graphs use of ours is kept for good.

    That is each plan and each state tensor, once. What a step allocates while it is recorded lies
    in the graph's own pool. So may the gradients, which would pin that pool: only the latest
    graphs' are kept, and torch's optimizers keep none.
    """

    def __init__(self) -> None:
        self._kept: dict[int, object] = {}
        self._latest_grads: deque[object] = deque(maxlen=2)

    def keep(self, step: Step, plan: Plan, counters: Mapping[str, Tensor]) -> None:
        self._latest_grads.append(step.grads)
        entries = [x for state in step.states for x in (state or {}).values()]
        numbers = [x for group in step.numbers for x in group if isinstance(x, Tensor)]
        self._kept.update((id(x), x) for x in (plan, *entries, *numbers, *counters.values()))

    def check(self, owner: str, plan: Plan, counters: Mapping[str, Tensor]) -> None:
        self._check_counts(owner, plan.batches)
        if plan.group_scalars.are_on_host:
            raise RuntimeError(_NOT_CAPTURABLE.format(owner))
        if any(x not in counters or counters[x].device != plan.device for x in plan.counters):
            raise RuntimeError(_STEP_FIRST.format(owner))

    @staticmethod
    def _check_counts(owner: str, batches: Sequence[Batch]) -> None:
        """Refuses counts that are on the host, because a replay would not advance them."""
        for program in (batch.program for batch in batches):
            if _running_counts(program) and not program.scalars_on_device:
                raise RuntimeError(_NOT_CAPTURABLE.format(owner))

    def check_planning(self, owner: str, batches: Sequence[Batch]) -> None:
        """Refuses to make state or kernels while capturing, which each replay would repeat."""
        captured = [x for x in batches if platform_of(x.device).is_capturing(x.device)]
        self._check_counts(owner, captured)
        if any(batch.backend == "kernel" or not _is_placed(batch) for batch in captured):
            raise RuntimeError(_STEP_FIRST.format(owner))


def counts_only_for_noise(program: Program) -> bool:
    if not program.update.uses_index or program.param_dtype.itemsize > 2:
        return False
    return bool(program.scalars) and _running_counts(program) <= {ROUNDING_STEP}


def _running_counts(program: Program) -> set[str]:
    return program.scalars.keys() - set(program.rule.start_markers)


def _is_placed(batch: Batch) -> bool:
    return all(
        isinstance(entry := member.draft.get(key), Tensor)
        and (entry.device, entry.dtype) == (batch.device, batch.state_dtypes.get(key, entry.dtype))
        for member in batch.members
        for key in batch.program.initial
    )
