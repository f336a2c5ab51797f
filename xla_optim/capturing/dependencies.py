"""What autograd's graph says about each result of a piece. Sets are held as bit masks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from xla_optim.compat import autograd
from xla_optim.compat.tensors import storage_id


class Reach(NamedTuple):
    """What the gradient of one result depends on and flows to, as sets of positions."""

    inputs: int = 0
    results: int = 0  # The nearest other results.
    saving_steps: int = 0  # Operations that have saved tensors, and free them when they run.
    saved: int = 0  # Which of the inputs, followed by the results, those operations have saved.

    def joined(self, other: "Reach") -> "Reach":
        return Reach(*(a | b for a, b in zip(self, other, strict=True)))


def reaches(
    leaves: Sequence[Tensor],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    saved_by: Mapping[autograd.Node, Sequence[Tensor]],
) -> dict[int, Reach]:
    """For each result that has a gradient, in an order in which each follows those it reaches."""
    leaf_of = {id(leaf): i for i, leaf in enumerate(leaves)}
    place_of = {storage_id(tensor): i for i, tensor in enumerate([*inputs, *results])}
    result_of = {(x.grad_fn, x.output_nr): i for i, x in enumerate(results) if x.requires_grad}
    found: dict[autograd.Node, Reach] = {}
    seen: set[autograd.Node] = set()
    for root, _ in result_of:
        for node in autograd.upstream_first(root, seen):
            saved = list(map(storage_id, saved_by.get(node, ())))
            reach = Reach(
                inputs=1 << leaf_of[id(node.variable)] if hasattr(node, "variable") else 0,
                saving_steps=bool(saved) << len(found),
                saved=sum({1 << place_of[storage] for storage in saved if storage in place_of}),
            )
            for edge in node.next_functions:
                earlier = found.get(edge[0], Reach())
                if edge in result_of:
                    earlier = earlier._replace(results=1 << result_of[edge])
                reach = reach.joined(earlier)
            found[node] = reach
    order = {node: place for place, node in enumerate(found)}
    edges = sorted(result_of, key=lambda edge: order[edge[0]])
    return {result_of[edge]: found[edge[0]] for edge in edges}


def members(bits: int) -> Iterator[int]:
    return (place for place in range(bits.bit_length()) if bits >> place & 1)
