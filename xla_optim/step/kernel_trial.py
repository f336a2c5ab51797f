"""Tries each Triton kernel on a small sample, against `foreach`, before it touches real weights."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Member, Step
from xla_optim.backends.choice import BACKENDS
from xla_optim.backends.fused import kernel
from xla_optim.compat.tensors import as_real
from xla_optim.ir import passes
from xla_optim.ir.graph import Node, Value
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Number, Settings
from xla_optim.state.placement import store
from xla_optim.state.shared import COUNTERS
from xla_optim.transforms.skip import FOUND_INF
from xla_optim.transforms.unscale import GRAD_SCALE

_STEPS = 2  # The second one reads state that is not zero.
_RATE = 0.05  # The real one may be too small to show in the weights, or 0 during a warm-up.
_GLOBAL_NUMBERS = {FOUND_INF: 0.0, GRAD_SCALE: 2.0, **dict.fromkeys(COUNTERS, 0.0)}
# The first shape takes a kernel's aligned path over several tiles, and the second its general one.
_SHAPES = [(2096,), (37, 3)]
# A shape's axes are cut to the first of these lengths that keeps its kernel.
_LONGEST_AXES = (72, 136, 264, 520, 1032)

_lock = threading.Lock()
_problems: dict[object, str | None] = {}  # For each kernel tried: why it failed, or None.


def confirm(batch: Batch, step: Step) -> None:
    """Hands the batch to `foreach` if its Triton kernel fails.

    A CUDA graph never records this, because planning refuses such kernels during a capture.
    """
    if batch.backend != "kernel" or not kernel.uses_triton(batch.device):
        return
    key = (kernel.triton_build(batch), batch.device, batch.dtype)
    with _lock:
        had_failed, is_new = any(_problems.values()), key not in _problems
        if is_new:
            _problems[key] = _problem(batch, step.numbers[batch.groups[0]])
    if problem := _problems[key]:
        batch.backend, batch.reason = "foreach", f"the Triton kernel failed its trial: {problem}"
        if is_new and not had_failed:
            warnings.warn(
                f"xla_optim uses foreach on {batch.device}, which is slower, because "
                f"{batch.reason}. optimizer.backends() shows which groups this concerns.",
                stacklevel=1,
            )


def _problem(batch: Batch, numbers: Sequence[Number]) -> str | None:
    try:
        with torch.no_grad():
            small = _shrunk(batch)
            ours, theirs = (_Sample(small, name, numbers) for name in ("kernel", "foreach"))
            for _ in range(_STEPS):
                actual, expected = ours.step(), theirs.step()
                for name, tensor in actual.items():
                    if not _agree(tensor, expected[name], batch.dtype):
                        return f"its {name[0]} differs from foreach's"
                    tensor.copy_(expected[name])  # Otherwise rounding differences would add up.
    except Exception as error:  # Triton, its compilers and the driver each raise their own.
        last_line = str(error).strip().rpartition("\n")[2]
        return f"{type(error).__name__}: {last_line}"
    return None


def _agree(actual: Tensor, expected: Tensor, weights: torch.dtype) -> bool:
    if not expected.numel():
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        # Encoded state may round to the neighbouring whole number.
        return torch.allclose(actual.float(), expected.float(), rtol=0, atol=1)
    share = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    actual, expected = (as_real(x.detach().cpu()).double() for x in (actual, expected))
    limit = share * float(expected.nan_to_num(0, 0, 0).abs().max())
    is_off = ~torch.isclose(actual, expected, rtol=0, atol=limit, equal_nan=True)
    # Where a narrow weight rounds the other way, its Kahan remainder moves by a whole last place.
    is_near = (actual - expected)[is_off].abs() <= torch.finfo(weights).eps
    return int(is_off.sum()) <= is_off.numel() // 50 and bool(is_near.all())


class _Sample:
    """A batch like the real one, on tensors of its own. All samples draw the same numbers."""

    def __init__(self, like: Batch, backend: str, numbers: Sequence[Number]) -> None:
        self._generator, program = torch.Generator().manual_seed(0), like.program
        numbers = list(numbers)
        if isinstance(lr := program.options.get("lr"), Value):
            real = numbers[lr.node.attr]
            rate = torch.full_like(real, _RATE) if isinstance(real, Tensor) else _RATE
            numbers[lr.node.attr] = rate
        dims = program.param.dims
        params = [
            torch.empty(shape, dtype=like.dtype, device=like.device)
            for shape in (_SHAPES if dims is None else [dims, dims])
        ]
        if dims is None:
            params[1] = params[1].t()  # As with channels_last, memory has another order.
        members = [
            Member(self._fill(param, -0.1, 0.1), 0, place, "a sample", {})
            for place, param in enumerate(params)
        ]
        self._batch = dataclasses.replace(like, backend=backend, members=members, is_repeat=False)
        state: dict[Tensor, dict[str, Tensor]] = {param: {} for param in params}
        store([self._batch], [Settings(program.structure, numbers, {})], state, for_step=True)
        grads = [torch.empty_like(param, dtype=like.traits.grad_dtype) for param in params]
        self._step = Step(grads, list(state.values()), [numbers], {})
        (self._runner,) = BACKENDS[backend].runners([self._batch], self._step, compiling=False)

    def step(self) -> dict[tuple[str, int], Tensor]:
        """Returns everything that the step has measured or may have written."""
        batch, step, runner = self._batch, self._step, self._runner
        for grad in step.grads:
            # Gradients are far from zero, so that a rounding difference cannot flip a sign.
            self._fill(grad, 0.5, 1.5)
            if grad.ndim:
                grad[::2].neg_()
        numbers = {x: torch.full((), n, device=batch.device) for x, n in _GLOBAL_NUMBERS.items()}
        bound, results = runner.bind(step), {}
        for depth in sorted(batch.program.measures):
            for total, share in runner.measure(bound, numbers, depth):
                numbers[total.name] = results[total.name, 0] = share
        runner.update(bound, numbers)
        for place, member in enumerate(batch.members):
            results["weight", place] = member.param
            results["gradient", place] = step.grads[place]
            results |= {(key, place): step.states[place][key] for key in batch.program.tensors}
        return results

    def _fill(self, tensor: Tensor, low: float, high: float) -> Tensor:
        drawn = torch.empty(as_real(tensor).shape, dtype=torch.float32, device="cpu")
        as_real(tensor).copy_(drawn.uniform_(low, high, generator=self._generator))
        return tensor


def _shrunk(batch: Batch) -> Batch:
    """A program for one shape is cut down, as far as Triton still builds the very same kernel."""
    for longest in _LONGEST_AXES if batch.program.param.dims else ():
        small = dataclasses.replace(batch, program=_with_short_axes(batch.program, longest))
        if kernel.triton_build(small) == kernel.triton_build(batch):
            return small
    return batch


def _with_short_axes(program: Program, longest: int) -> Program:
    @functools.cache
    def cut(node: Node) -> Node:
        if not node.dims:
            return node
        # The remainder decides whether rows are aligned.
        dims = tuple(min(size, longest + size % 8) for size in node.dims)
        attr = dims if node.op is Op.RESHAPE else node.attr
        return dataclasses.replace(node, dims=dims, attr=attr)

    initial = passes.rewrite(program.initial.values(), cut)
    return dataclasses.replace(
        program.rewritten(cut),
        param=cut(program.param),
        grad=cut(program.grad),
        index=cut(program.index),
        tensors={key: cut(node) for key, node in program.tensors.items()},
        initial={key: initial[node] for key, node in program.initial.items()},
    )
