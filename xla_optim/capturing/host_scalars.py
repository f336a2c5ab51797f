"""Uploads a graph's 0-d CPU tensors first, so that the ops which read them can be recorded."""

import operator

import torch
from torch import Tensor, fx

from xla_optim.capturing import screening
from xla_optim.capturing.allowed import OPERATORS
from xla_optim.compat.dynamo import frames as dynamo

_NAMES = ("add", "sub", "mul", "div")
# These ops treat such a tensor alike on the CPU and on the device.
_TAKERS = {*OPERATORS, *_NAMES, *(getattr(torch, x) for x in _NAMES), "to"} - {
    operator.getitem,
    operator.setitem,
}


def upload_first(module: fx.GraphModule) -> None:
    graph, constants = module.graph, screening.host_constants(module)
    known = screening.host_constants(module, from_inputs=True)
    operations = screening.operations(module)
    if not (first := next((node for node in operations if node not in known), None)):
        return
    uploads: dict[tuple[object, ...], fx.Node] = {}
    for node in operations:
        result = dynamo.example_of(node)
        if (
            node.target not in _TAKERS
            or not isinstance(result, Tensor)
            or result.device.type != "xla"
        ):
            continue
        for operand in node.all_input_nodes:
            if (
                operand in known
                and operand not in constants
                and not dynamo.example_of(operand).ndim
            ):
                # `to` returns the upload itself, so it cannot share one.
                if (key := (operand, result.device, node.target == "to" and node)) not in uploads:
                    uploads[key] = _upload_before(first, operand, result)
                node.replace_input_with(operand, uploads[key])
    if uploads:
        for node in [x for x in graph.nodes if x in known and x.op != "placeholder"]:
            first.prepend(node)
        for node in uploads.values():
            first.prepend(node)


def _upload_before(first: fx.Node, scalar: fx.Node, result: Tensor) -> fx.Node:
    with first.graph.inserting_before(first):
        node = first.graph.call_function(screening.upload, (scalar, result.device))
    node.meta["example_value"] = result.new_empty((), dtype=dynamo.example_of(scalar).dtype)
    return node
