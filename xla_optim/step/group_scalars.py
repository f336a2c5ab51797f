"""The state that a rule keeps for a group or for the whole optimizer.

It is stored in the groups. Programs read it as they read options, and the plan advances it once
in a step. It is Python numbers unless it depends on a value that only the device knows.
"""

import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from xla_optim import options
from xla_optim.backends.batch import GlobalNumbers
from xla_optim.backends.platform import Platform
from xla_optim.backends.platforms import platform_of
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Kind, Level, Node, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program, arguments_below
from xla_optim.ir.settings import Number
from xla_optim.state import counts
from xla_optim.step.groups import Groups, Recipe, asks_for_device_scalars
from xla_optim.step.tracing import Request, trace

Numbers = Sequence[Sequence[Number]]  # By group.
Updates = list[tuple[int, str, Number]]  # A group, a name and the new value.


def complete(recipe: Recipe, group: dict[str, Any], first: Mapping[str, Any]) -> None:
    """Gives a new group its scalars. `first` is the optimizer's first group."""
    initial = recipe.initial_scalars(group)
    if taken := [key for key in initial if key in recipe.defaults or key == "params"]:
        raise ValueError(f"{recipe.owner} has both an option and state named {taken[0]!r}")
    for key, value in initial.items():
        group.setdefault(key, value)
    group.update({key: first[key] for key in recipe.optimizer_scalars()})


def check(recipe: Recipe, group: Mapping[str, Any], index: int) -> None:
    for key in recipe.initial_scalars(group):
        if key not in group:
            raise ValueError(f"Group {index} lacks {key!r}, which is state of {recipe.owner}")
        value = group[key]
        if not (isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)):
            raise ValueError(f"{key!r} of group {index} must be one number, not {value!r}")


def with_optimizer_options(recipes: Sequence[Recipe], groups: Groups) -> Groups:
    """The groups, with the first one's values for the options that hold for all of them."""
    result = list(groups)
    for recipe in (recipe for recipe in set(recipes) if recipe.rule.optimizer_options):
        first, *others = (index for index, own in enumerate(recipes) if own is recipe)
        shared = {x: groups[first][x] for x in recipe.rule.optimizer_options if x in groups[first]}
        for index in others:
            result[index] = groups[index] | shared
            for name, value in shared.items():
                if not options.same(groups[index].get(name, value), value):
                    recipe.warn_once(f"{recipe.owner} takes {name} from its first group alone")
    return result


def as_numbers(recipes: Sequence[Recipe], groups: Groups) -> None:
    """Reads back those that are tensors, as a state dict holds Python numbers."""
    found = [
        (group, key, type(initial))
        for recipe, group in zip(recipes, groups, strict=True)
        for key, initial in recipe.initial_scalars(group).items()
        if isinstance(group.get(key), Tensor)
    ]
    values = counts.read([group[key] for group, key, _ in found])
    for (group, key, kind), value in zip(found, values, strict=True):
        group[key] = int(value) if kind is int else value


def kinds(recipe: Recipe, group: Mapping[str, Any]) -> tuple[tuple[str, Kind], ...]:
    initial = recipe.initial_scalars(group)
    return tuple((key, Kind.INT if type(x) is int else Kind.FLOAT) for key, x in initial.items())


class _Part(NamedTuple):
    """One group's scalars."""

    group: int
    inputs: dict[str, Node]
    homes: list[int]  # For each input, the group whose value counts.
    outputs: dict[str, Node]  # Of the inputs whose home is this group.
    on_host: list[Node]  # What the outputs need, in order.
    for_device: tuple[Node, ...]  # What the device takes to compute them.


class GroupScalars:
    """Those of all groups, under one plan."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        groups: Groups,
        requests: Sequence[Request],
        device: torch.device,
    ) -> None:
        self._device, self._platform = device, platform_of(device)
        found = {i: groups[i] for i, request in enumerate(requests) if request.group_scalars}
        asked = {i for i, group in found.items() if asks_for_device_scalars(group, device)}
        self._differentiable = {i for i in asked if groups[i].get("differentiable")}
        self._in_place = bool(asked - self._differentiable)
        programs = {i: _program(requests[i], group, Level.HOST) for i, group in found.items()}
        on_device = asked or any(
            node.level is Level.DEVICE or counts.is_on_a_device(groups[index].get(key))
            for index, program in programs.items()
            for key, node in program.new_group_scalars.items()
        )
        self.level = Level.DEVICE if on_device else Level.HOST
        self._parts: list[_Part] = []
        self._copies: dict[tuple[int, str], list[int]] = defaultdict(list)
        self._dtype = torch.float32
        for index, group in found.items():
            program = _program(requests[index], group, self.level).expanded
            self._dtype = torch.promote_types(self._dtype, program.dtype)
            whole, first = recipes[index].optimizer_scalars(), recipes.index(recipes[index])
            homes = {key: first if key in whole else index for key in program.group_scalars}
            for key, home in homes.items():
                self._copies[home, key].append(index)
            self._parts.append(_part(index, program, homes))

    @property
    def are_on_host(self) -> bool:
        return bool(self._parts) and self.level is Level.HOST

    def bind(self, groups: Groups, values: Numbers) -> Numbers | None:
        """Each group's options and then its scalars, or None if the scalars have moved."""
        found: dict[tuple[int, str], Number] = {}
        result = list(values)
        for part in self._parts:
            places = list(zip(part.homes, part.inputs, strict=True))
            for home, key in places:
                value = groups[home][key]
                if self.level is Level.HOST and counts.is_on_a_device(value):
                    return None
                if (home, key) not in found:
                    found[home, key] = self._placed(value, part.inputs[key])
            result[part.group] = [*values[part.group], *map(found.__getitem__, places)]
        return result

    def advance(self, numbers: Numbers, global_numbers: GlobalNumbers) -> Updates:
        """Their values after this step. Call it last, because it may overwrite the old ones."""
        new = [
            (part, key, value)
            for part in self._parts
            if part.outputs
            for key, value in zip(
                part.outputs, self._evaluate(part, numbers[part.group], global_numbers), strict=True
            )
        ]
        if self._in_place:  # A CUDA graph reads and writes the same tensors on every replay.
            copies = [value.clone() for _, _, value in new]
            new = [
                (part, key, cast(Tensor, numbers[part.group][part.inputs[key].attr]).copy_(copy))
                if part.group not in self._differentiable
                else (part, key, value)
                for (part, key, value), copy in zip(new, copies, strict=True)
            ]
        return [(i, key, value) for part, key, value in new for i in self._copies[part.group, key]]

    def _placed(self, value: Any, node: Node) -> Number:
        if self.level is Level.HOST:
            return float(value)
        if node.kind is Kind.FLOAT and self._would_be_narrow(value):
            # XLA_USE_BF16 would narrow an upload, but it leaves a computation's result float32.
            made = self._platform.evaluate((node,), {node: float(value)}, self._device, self._dtype)
            self._platform.settle(made)
            return made[0]
        if not isinstance(value, Tensor):
            dtype = torch.int32 if node.kind is Kind.INT else self._dtype
            value = torch.tensor(value, dtype=dtype, device="cpu")
        is_here = value.device == self._device
        return value if is_here else self._platform.transfer(value, self._device)

    def _would_be_narrow(self, value: Any) -> bool:
        if not self._platform.needs_integer_counts():
            return False
        is_here = isinstance(value, Tensor) and value.device == self._device
        return not is_here or self._platform.dtype_on_device(value).itemsize < 4

    def _evaluate(
        self, part: _Part, numbers: Sequence[Number], global_numbers: GlobalNumbers
    ) -> list[Any]:
        def given(node: Node) -> Any:
            # A total that no parameter has added to, for lack of gradients, is zero.
            return (
                numbers[node.attr] if node.op is Op.NUMBER else global_numbers.get(node.attr, 0.0)
            )

        values = {x: np.float64(float(given(x))) for x in part.on_host if x.op in _GIVEN}
        interpreter.on_host([x for x in part.on_host if x.op not in _GIVEN], values)
        outputs = tuple(part.outputs.values())
        if self.level is Level.HOST:
            return [interpreter.as_python(node, values[node]) for node in outputs]
        inputs = {x: float(values[x]) if x in values else given(x) for x in part.for_device}
        if part.group in self._differentiable:
            with torch.enable_grad():  # Autograd follows torch's ops, but no XLA computation.
                return Platform.evaluate(self._platform, outputs, inputs, self._device, self._dtype)
        return self._platform.evaluate(outputs, inputs, self._device, self._dtype)


_GIVEN = (Op.NUMBER, Op.GLOBAL)


def _program(request: Request, group: Mapping[str, Any], level: Level) -> Program:
    """Any parameter's program will do, and a group advances even if none has a gradient."""
    usable = (x for x in group["params"] if not torch.nn.parameter.is_lazy(x))
    param = next(usable, torch.empty(1, 1, device="meta"))
    dtype = torch.float64 if param.dtype.to_real() is torch.float64 else torch.float32
    return trace(request._replace(group_level=level, dtype=dtype), tuple(param.shape))


def _part(index: int, program: Program, homes: Mapping[str, int]) -> _Part:
    outputs = {key: x for key, x in program.new_group_scalars.items() if homes[key] == index}
    order = schedule(outputs.values())
    for_device = [*arguments_below(Level.DEVICE, order)]
    for_device += [x for x in outputs.values() if x.level is Level.HOST]
    for_device += [x for x in order if x.op in _GIVEN and x.level is Level.DEVICE]
    on_host = [node for node in order if node.level is Level.HOST]
    return _Part(
        index,
        program.group_scalars,
        list(homes.values()),
        outputs,
        on_host,
        tuple(dict.fromkeys(for_device)),
    )
