"""Deals a stack of sharded matrices out whole over the ranks, with one collective each way."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.eager import stacks
from xla_optim.backends.fused.axes import Unfusable
from xla_optim.compat import dtensors
from xla_optim.compat.dtensors import Box, Labels, Layout
from xla_optim.ir.graph import Node
from xla_optim.ir.matrices import Core


class Exchange:
    """Among the ranks that hold parts, or copies, of the same matrices."""

    def __init__(self, core: Core, layout: Layout, labels: dict[Node, Labels]) -> None:
        mesh, self._copies = layout.mesh, core.copies
        # Ranks that hold different experts have whole ones already, and nothing to tell each other.
        apart = layout.cutting([0]) if core.copies > 1 else ()
        dims = [dim for dim in range(mesh.ndim) if dim not in apart and mesh.size(dim) > 1]
        if len(groups := dtensors.groups_over(mesh, dims)) > 1:
            raise Unfusable("no process group has just the ranks that share a matrix")
        self._group, self._device = next(iter(groups), None), mesh.device_type
        here = tuple(mesh.get_coordinate())
        self._places = dtensors.places_in(self._group, mesh) if dims else [here]
        self._me = self._places.index(here)
        self._layouts = {node: layout.following(own) for node, own in labels.items()}
        largest = max(math.prod(self._whole(node)) for node in labels)
        matrices = len(self._places) * max(1, stacks.STACK_ELEMENTS // max(1, largest))
        held = -(-core.copies // math.prod(map(mesh.size, apart)))
        self.members_per_stack = max(1, matrices // held)

    def run_on_whole_matrices(
        self, core: Core, shards: Sequence[Tensor], numbers: Sequence[Any], dtype: torch.dtype
    ) -> list[Tensor]:
        home, members = shards[0].device, len(shards[0])
        held = shards[0].shape[1] if self._copies > 1 else 1
        if self._copies > 1:
            shards = [x.flatten(0, 1).unsqueeze(1) for x in shards]
        ranks = len(self._places)
        ends = [members * held * rank // ranks for rank in range(ranks + 1)]
        hands = list(itertools.starmap(range, itertools.pairwise(ends)))
        mine = slice(ends[self._me], ends[self._me + 1])
        wholes = [
            self._gather(node, shard.to(self._device), hands)
            for node, shard in zip(core.taken, shards, strict=True)
        ]
        own = [x.to(self._device) if isinstance(x, Tensor) else x for x in numbers]
        own = [
            x.repeat_interleave(held)[mine] if isinstance(x, Tensor) and x.ndim else x for x in own
        ]
        results = stacks.run(core, wholes, own, dtype, cut=self._copies)
        spread = [
            self._scatter(node, whole, hands).to(home)
            for node, whole in zip(core.given, results, strict=True)
        ]
        return (
            [x.squeeze(1).unflatten(0, (members, held)) for x in spread]
            if self._copies > 1
            else spread
        )

    def _whole(self, node: Node) -> tuple[int, ...]:
        dims = node.dims or ()
        return (1, *dims[1:]) if self._copies > 1 else dims

    def _boxes(self, node: Node) -> list[Box]:
        """What each rank holds of one matrix."""
        boxes = [self._layouts[node].box(node.dims or (), place) for place in self._places]
        return [(range(1), *box[1:]) for box in boxes] if self._copies > 1 else boxes

    def _gather(self, node: Node, shards: Tensor, hands: list[range]) -> Tensor:
        cutting, boxes = self._layouts[node].cutting(), self._boxes(node)
        replica = [
            [x for dim, x in enumerate(place) if dim not in cutting] for place in self._places
        ]
        # A rank takes each shard from the copy that is in its own replica of the model.
        peers = [rank for rank, own in enumerate(replica) if own == replica[self._me]]
        hand = hands[self._me]
        if len(set(map(tuple, replica))) == len(replica):
            return shards[hand.start : hand.stop]
        sent = {rank: shards[hands[rank].start : hands[rank].stop] for rank in peers}
        sizes = {rank: (len(hand), *map(len, boxes[rank])) for rank in peers}
        whole = shards.new_empty(len(hand), *self._whole(node))
        for rank, part in self._all_to_all(sent, sizes, shards).items():
            dtensors.cut(whole, (range(len(hand)), *boxes[rank])).copy_(part)
        return whole

    def _scatter(self, node: Node, whole: Tensor, hands: list[range]) -> Tensor:
        if len(hands) == 1:
            return whole
        boxes = self._boxes(node)
        sent = {i: dtensors.cut(whole, (range(len(whole)), *box)) for i, box in enumerate(boxes)}
        sizes = {i: (len(hand), *map(len, boxes[self._me])) for i, hand in enumerate(hands)}
        return torch.cat(list(self._all_to_all(sent, sizes, whole).values()))

    def _all_to_all(
        self, sent: dict[int, Tensor], shapes: dict[int, tuple[int, ...]], like: Tensor
    ) -> dict[int, Tensor]:
        ranks = range(len(self._places))
        outgoing = [sent[rank].numel() if rank in sent else 0 for rank in ranks]
        incoming = [math.prod(shapes.get(rank, (0,))) for rank in ranks]
        source, target = like.new_empty(sum(outgoing)), like.new_empty(sum(incoming))
        for rank, part in enumerate(source.split(outgoing)):
            if rank in sent:
                part.view(sent[rank].shape).copy_(sent[rank])
        torch.distributed.all_to_all_single(target, source, incoming, outgoing, self._group)
        parts = target.split(incoming)
        return {rank: parts[rank].view(shape) for rank, shape in shapes.items()}
