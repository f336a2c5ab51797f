"""Runs entries of torch's `op_db` and `module_db` with and without capture.

The tests call these functions in a process of their own, because torch_xla aborts on some inputs.
"""

import copy
import functools
import gc
import itertools
import operator
from typing import NamedTuple

import torch
from capture.runs import assert_same_outcome, both, plain, reasons
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from support.training import sync

FLOAT = torch.float32
OPS = {
    op.formatted_name: op
    for op in op_db
    if op.supports_autograd and FLOAT in op.supported_backward_dtypes("cpu")
}
MODULES = {module.formatted_name: module for module in module_db}


class Outcome(NamedTuple):
    nodes: int
    reasons: set[str]


class NotOnXla(Exception):
    """Plain torch_xla cannot run the entry."""


def to_device(tree):
    def move(x):
        if isinstance(x, torch.device):
            return torch.device("xla:0")
        return x.detach().to("xla").requires_grad_(x.requires_grad)

    return tree_map_only((torch.Tensor, torch.device), move, tree)


def run_twice(call, arguments, module=None):
    """Outputs, gradients, inputs and buffers, of a first call and of a replay on other values."""
    results = []
    for scale in (1.0, 0.75):
        args, kwargs = to_device(tree_map_only(torch.Tensor, scaled(scale), arguments))
        inputs = [x for x in tree_leaves([args, kwargs]) if torch.is_tensor(x)]
        outputs = [x for x in tree_leaves(call(*args, **kwargs)) if torch.is_tensor(x)]
        if roots := [x for x in outputs if x.requires_grad]:
            cotangents = [torch.rand(x.shape, dtype=x.dtype).to(x.device) for x in roots]
            torch.autograd.backward(roots, cotangents)
        sync()
        held = [*module.parameters(), *module.buffers()] if module else []
        tensors = [*outputs, *inputs, *held, *(x.grad for x in inputs + held if x.is_leaf)]
        results.append([x if x is None else x.detach().cpu().clone() for x in tensors])
    return results


def scaled(scale):
    def scale_if_differentiable(x):
        return (x.detach() * scale).requires_grad_() if x.requires_grad else x

    return scale_if_differentiable


def first_that_runs(programs):
    """Compares the first sample that plain torch_xla can run."""
    gc.freeze()  # Each recording collects garbage, and torch's tables are large.
    for program in itertools.islice(programs, 3):

        def marked(wrap, program=program):
            try:
                return program(wrap)
            except Exception as error:
                if wrap is plain:
                    raise NotOnXla from error
                raise

        try:
            actual, expected, nodes = both(marked, may_warn=True)
        except NotOnXla:
            continue
        assert_same_outcome(actual, expected)
        return Outcome(nodes, {reason.name for reason in reasons()})
    return None


def largest_first(samples, tensors_of):
    def size(sample):
        return min(
            sum(x.numel() for x in tree_leaves(tensors_of(sample)) if torch.is_tensor(x)), 99
        )

    return sorted(itertools.islice(samples, 12), key=size, reverse=True)


def compare_op(name):
    def program(sample, wrap):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            results = result if isinstance(result, (tuple, list)) else [result]
            # A view of an input is never recorded, unless something is computed from it.
            return [x.clone() for x in results if torch.is_tensor(x)]

        return run_twice(wrap(call), ([sample.input, *sample.args], sample.kwargs))

    torch.manual_seed(0)
    function = without_seeding(OPS[name].op)
    samples = OPS[name].sample_inputs("cpu", FLOAT, requires_grad=True)
    samples = largest_first(samples, operator.attrgetter("input"))
    return first_that_runs(functools.partial(program, x) for x in samples)


def without_seeding(function):
    """The table seeds the generators inside its random ops, and so would keep them in Python."""
    if "wrapper_set_seed" not in getattr(getattr(function, "__code__", None), "co_names", ()):
        return function
    names = function.__globals__ | {"wrapper_set_seed": lambda op, *args, **kw: op(*args, **kw)}
    return type(function)(function.__code__, names, closure=function.__closure__)


def compare_module(name):
    def program(sample, wrap):
        made, given = copy.deepcopy(sample.constructor_input), sample.forward_input
        module = entry.module_cls(*to_device(made.args), **to_device(made.kwargs)).to("xla")
        return run_twice(wrap(module), (given.args, given.kwargs), module)

    torch.manual_seed(0)
    entry = MODULES[name]
    samples = entry.module_inputs_func(entry, "cpu", FLOAT, requires_grad=True, training=True)
    samples = largest_first(samples, operator.attrgetter("forward_input.args"))
    return first_that_runs(functools.partial(program, x) for x in samples)
