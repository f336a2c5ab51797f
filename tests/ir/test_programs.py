"""Phases and passes."""

import pytest
import torch

import xla_optim
from xla_optim import ops
from xla_optim.backends.fused import cpp_source, triton_source
from xla_optim.backends.xla import lowering
from xla_optim.ir import interpreter, passes
from xla_optim.ir.primitives import COMPOSITE, INPUTS, PRODUCTS, Op

from support.rules import optimizer_for
from support.training import make_params


def program_of(optimizer):
    (batch,) = optimizer._xla_optim_stepper.expected_batches(optimizer.param_groups, {})
    return batch.program


def test_clipping_and_skipping_share_one_measuring_phase():
    program = program_of(
        xla_optim.LAMB(make_params([(2, 3)]), max_grad_norm=1, skip_nonfinite=True)
    )
    assert [[total.name for total in phase.totals] for phase in program.phases] == [
        ["NORM of gradients"],
        [],
    ]
    assert program.measures[0].outputs == (program.grad,)


def test_equal_expressions_are_computed_once():
    kind = optimizer_for(lambda p, g, state, hyper: (ops.exp(g * 2) + ops.exp(g * 2), {}))
    body = program_of(kind(make_params([(2,)]), foreach=True)).update.body
    assert [node.op for node in body] == [Op.CONST, Op.MUL, Op.EXP, Op.ADD]


def test_expanding_leaves_no_composite_primitive():
    program = program_of(xla_optim.Rprop(make_params([(2,)], dtype=torch.float64), foreach=True))
    assert {node.op for node in program.update.body} & COMPOSITE
    assert not {node.op for node in program.expanded.update.body} & COMPOSITE


# Generated kernels take no program that reorders elements, and get their seeds as coefficients.
_NEVER_IN_KERNELS = {*PRODUCTS, Op.PERMUTE, Op.EVERY_NTH, Op.SEED}
_SPELLED = {
    "torch": interpreter.TORCH_PRIMITIVES,
    "xla": lowering.PRIMITIVES,
    "c++": {*cpp_source.SPELLING, *_NEVER_IN_KERNELS},
    "triton": {*triton_source.SPELLING, *_NEVER_IN_KERNELS},
}


@pytest.mark.parametrize("name", _SPELLED)
def test_every_back_end_covers_every_primitive(name):
    computed = frozenset(Op) - INPUTS - {Op.CONST, Op.TOTAL}
    assert computed - _SPELLED[name] - passes._DEFINITIONS.keys() == set()


def test_a_decision_between_factors_leaves_the_elements():
    def update(p, g, state, hyper):
        return ops.where(hyper.lr > 1, p * hyper.lr, p) + hyper.lr * -g, {}

    body = program_of(optimizer_for(update)(make_params([(2,)]), foreach=True)).expanded.update.body
    assert [node.op for node in body] == [Op.MUL, Op.MUL, Op.ADD]
