"""Makes graphs out of parts of one."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from xla_optim.capturing import running, screening
from xla_optim.compat import recomputation
from xla_optim.compat.dynamo.regions import Region, region_of

_RESEEDS = "xla_optim reseeds"


def extract(
    graph: fx.GraphModule, nodes: list[fx.Node], constants: set[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A graph of these operations, with the nodes of `graph` that it takes and that it gives."""
    part, members = fx.Graph(), set(nodes)
    used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in members)
    inputs = [node for node in used if node not in constants]
    copies = {node: part.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta = node.meta
    copy_of = _copier(part, copies)
    for node in nodes:
        copy_of(node)
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    part.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(graph, part), inputs, outputs


def with_checkpoints(graph: fx.GraphModule) -> fx.GraphModule:
    """The ops of each checkpointed block become one call, which keeps only its inputs."""
    groups = [(x, list(y)) for x, y in itertools.groupby(screening.operations(graph), region_of)]
    if not any(region for region, _ in groups):
        return graph
    folded, constants = fx.Graph(), screening.host_constants(graph)
    copies = {x: folded.node_copy(x) for x in graph.graph.nodes if x.op == "placeholder"}
    copy_of = _copier(folded, copies)
    for region, nodes in groups:
        if region is None:
            for node in nodes:
                copy_of(node)
            continue
        part, inputs, outputs = extract(graph, nodes, constants)
        call = folded.call_function(_checkpointed(part, region), tuple(map(copy_of, inputs)))
        call.stack_trace, call.meta[_RESEEDS] = nodes[0].stack_trace, region.reseeds
        for place, node in enumerate(outputs):
            copies[node] = folded.call_function(operator.getitem, (call, place))
            copies[node].stack_trace = node.stack_trace
    copy_of([*graph.graph.nodes][-1])
    return fx.GraphModule(graph, folded)


def reseeds(folded: fx.GraphModule) -> bool:
    return any(node.meta.get(_RESEEDS) for node in folded.graph.nodes)


def _checkpointed(part: fx.GraphModule, region: Region) -> Callable[..., Any]:
    run = running.runner_of(part)

    def checkpointed(*inputs: Tensor) -> Any:
        return recomputation.behind_barriers(
            run, *inputs, use_reentrant=False, preserve_rng_state=region.keeps_seed
        )

    return checkpointed


def _copier(graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> Callable[[fx.Node], fx.Node]:
    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    return copy_of
