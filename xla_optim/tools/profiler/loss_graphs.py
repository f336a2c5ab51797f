"""Tells what is new in the graph of a loss. Unlike a probe, it sees the very step that compiles."""

import re
from itertools import zip_longest
from typing import Literal, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from xla_optim.compat import xla_runtime
from xla_optim.compat.tensors import is_plain, is_xla

_MOST_GRAPHS = 1_000
_NODE = re.compile(r"^ *%\d+ = (.+?) ([\w:]+)\([%\d., ]*\)(.*)$", re.MULTILINE)
_INPUT = "xla::device_data"


class Novelty(NamedTuple):
    reason: Literal["shape", "constant", "branch"]
    detail: str


class _Node(NamedTuple):
    form: str
    op: str
    attributes: str


class LossGraphs:
    def __init__(self) -> None:
        self._hashes: set[bytes] = set()
        self._digests: set[int] = set()
        self._input_forms: set[str] = set()
        self._latest: list[_Node] = []
        self._novelty: Novelty | None = None

    @property
    def count(self) -> int:
        return max(len(self._digests), 1)

    def look_at(self, losses: object, *, is_read: bool = False) -> None:
        """Call it before the backward pass, and before a read, which may compute the loss.

        Only a graph with a new hash is printed.
        """
        for loss in tree_leaves(losses)[:1]:
            if isinstance(loss, Tensor) and is_xla(loss) and is_plain(loss):
                found = xla_runtime.pending_graph_hash(loss)
                if found and found not in self._hashes and len(self._hashes) < _MOST_GRAPHS:
                    self._hashes.add(found)
                    self._compare(xla_runtime.pending_graph_text(loss), is_read)

    def close_step(self) -> Novelty | None:
        novelty, self._novelty = self._novelty, None
        return novelty

    def _compare(self, text: str, is_read: bool) -> None:
        nodes = [_Node(*found) for found in _NODE.findall(text)]
        forms = [_sizes(node.form) for node in nodes if node.op == _INPUT]
        fresh = [form for form in forms if form not in self._input_forms and form != "()"]
        if fresh and self._input_forms:
            self._novelty = Novelty("shape", f"an input has the new shape {fresh[0]}")
        self._input_forms.update(forms)
        if not is_read:
            if (digest := hash(tuple(nodes))) not in self._digests and self._latest:
                self._novelty = self._novelty or _difference(self._latest, nodes)
            self._digests.add(digest)
            self._latest = nodes


def _difference(before: list[_Node], after: list[_Node]) -> Novelty:
    old, new = next(pair for pair in zip_longest(before, after) if pair[0] != pair[1])
    if old and new and old.op == new.op == _INPUT:
        return Novelty("shape", f"an input has the shape {_sizes(new.form)} in a new combination")
    if old and new and old.op == new.op:
        return Novelty("constant", f"{new.op} got other numbers, on the way to the loss")
    return Novelty("branch", f"different ops ran on the way to the loss, from {(new or old).op} on")


def _sizes(form: str) -> str:
    return f"({', '.join(re.findall(r'[0-9]+', form.partition('[')[2].partition(']')[0]))})"
