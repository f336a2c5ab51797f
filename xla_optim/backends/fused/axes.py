"""Works out along which of the parameter's axes each tensor in a phase varies."""

import functools
import itertools

from xla_optim.ir.graph import Dims, Level, Node
from xla_optim.ir.matrices import FromCore, collapsed
from xla_optim.ir.primitives import PRODUCTS, REDUCTIONS, Op
from xla_optim.ir.program import Phase, Program

Axes = tuple[int, ...]
_Labels = tuple[int | None, ...]  # For each dimension its axis, or None if its size is 1.

MULTIPLIES = "the rule multiplies or transposes matrices"
_ANY_SHAPE = (-1,)  # A program for all shapes sees its parameter as flat.


class Unfusable(Exception):
    """Says what a loop over the parameter's axes cannot do."""


def axes_of(program: Program, phase: Phase) -> dict[Node, Axes]:
    """For each tensor, the parameter's axes that it has. Its elements lie in their order."""
    return {node: _axes(own) for node, own in labels_of(program, phase).items()}


def state_labels(program: Program, key: str) -> _Labels:
    return _labels_in_update(program)[program.tensors[key]]


@functools.lru_cache(maxsize=2048)
def _labels_in_update(program: Program) -> dict[Node, _Labels]:
    return labels_of(short := collapsed(program), short.update)


def labels_of(program: Program, phase: Phase) -> dict[Node, _Labels]:
    plain = (node for node in phase.body if not isinstance(node.attr, FromCore))
    if any(node.op in PRODUCTS or node.op is Op.PERMUTE for node in plain):
        raise Unfusable(MULTIPLIES)
    if any(node.op is Op.EVERY_NTH for node in phase.body):
        raise Unfusable("the rule samples every nth element")
    shape = _sizes(program.param.dims)
    # If state is stored without its axes of size 1, the rule's reshape of it tells where they were.
    reshaped = {x.args[0]: x for each in program.phases for x in each.body if x.op is Op.RESHAPE}
    labels: dict[Node, _Labels] = {}
    for node in dict.fromkeys([*program.inputs, *phase.nodes]):
        if node.level is not Level.TENSOR:
            continue
        sizes, args = _sizes(node.dims), [labels[arg] for arg in node.args if arg in labels]
        if isinstance(node.attr, FromCore):
            labels[node] = _align(sizes, shape)
        elif node.op is Op.STATE and node in reshaped and len(sizes) != len(shape):
            view = _sizes(reshaped[node].dims)
            labels[node] = _reshape(_align(view, shape), view, sizes)
        elif node.op is Op.RESHAPE and args:
            labels[node] = _reshape(args[0], _sizes(node.args[0].dims), sizes)
        elif node.op in REDUCTIONS:
            kept = zip(args[0], sizes, strict=False)
            labels[node] = tuple(None if size == 1 else label for label, size in kept)
        else:
            own = [_align(sizes, shape)] if node.op is Op.FULL or not args else []
            labels[node] = _broadcast([*args, *own])
    if not phase.totals:
        for target, output in zip(program.targets, phase.outputs, strict=True):
            _require(_axes(labels[target]) == _axes(labels[output]))
    return labels


def _sizes(dims: Dims) -> tuple[int, ...]:
    return _ANY_SHAPE if dims is None else dims


def _axes(labels: _Labels) -> Axes:
    axes = [label for label in labels if label is not None]
    _require(axes == sorted(set(axes)))
    return tuple(axes)


def _align(sizes: tuple[int, ...], shape: tuple[int, ...]) -> _Labels:
    """Matches the sizes to the parameter's axes from the right, as broadcasting does."""
    places = list(enumerate(sizes, start=len(shape) - len(sizes)))
    _require(all(size == 1 or (axis >= 0 and size == shape[axis]) for axis, size in places))
    return tuple(None if size == 1 else axis for axis, size in places)


def _reshape(labels: _Labels, old: tuple[int, ...], new: tuple[int, ...]) -> _Labels:
    _require([size for size in old if size != 1] == [size for size in new if size != 1])
    axes = iter(_axes(labels))
    return tuple(None if size == 1 else next(axes) for size in new)


def _broadcast(operands: list[_Labels]) -> _Labels:
    columns = [set(x) - {None} for x in itertools.zip_longest(*map(reversed, operands))]
    _require(all(len(column) < 2 for column in columns))
    return tuple(next(iter(column), None) for column in reversed(columns))


def _require(condition: bool) -> None:
    if not condition:
        raise Unfusable("the rule has tensors that do not follow the parameter's axes")
