"""Recognises a step that a hand-written kernel for the bare rule can run."""

from collections.abc import Mapping
from typing import NamedTuple

from xla_optim.ir import passes
from xla_optim.ir.graph import Node, Value, depends_on_parameter
from xla_optim.ir.primitives import Op


class Outline(NamedTuple):
    """What a step does besides calling its rule. Each node is one number for a whole group."""

    negates: bool  # Whether the rule gets the gradient with the opposite sign.
    multiplier: Node | None  # Of the gradient that the rule gets.
    written_multiplier: Node | None  # Of the gradient that is left in memory.
    skip: Node | None  # The condition under which nothing changes.


class Call(NamedTuple):
    """What goes into an update, and what comes out. The parameter is under the name ""."""

    grad: Value
    old: Mapping[str, Value]
    new: Mapping[str, Value]


def outline(step: Call, rule: Call, new_grad: Value | None) -> Outline | None:
    """None if the transforms do anything that an outline cannot say."""
    if step.old.keys() != rule.old.keys() or any(
        x is not rule.old[key] for key, x in step.old.items()
    ):
        return None
    negates = rule.grad.node.op is Op.NEG
    multipliers = []
    for grad in (
        rule.grad.node.args[0] if negates else rule.grad.node,
        (step.grad if new_grad is None else new_grad).node,
    ):
        factor, rest = passes.factor_of(grad)
        multiplier = factor.node if isinstance(factor, Value) else None
        if rest is not step.grad.node or _varies(multiplier):
            return None
        multipliers.append(multiplier)
    param = step.new[""].node
    skip = param.args[0] if param is not rule.new[""].node and param.op is Op.WHERE else None
    if _varies(skip):
        return None
    for key, result in step.new.items():
        node, expected = result.node, rule.new[key].node
        is_guarded = node.op is Op.WHERE and node.args == (skip, step.old[key].node, expected)
        if not (is_guarded if skip else node is expected):
            return None
    return Outline(negates, multipliers[0], multipliers[1], skip)


def _varies(node: Node | None) -> bool:
    return node is not None and depends_on_parameter(node)
