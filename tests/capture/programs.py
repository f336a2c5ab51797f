"""Random models from pieces of ordinary Python, which change between calls.

`python -m capture.programs FIRST COUNT` checks those seeds, and prints the ones that fail.
"""

import gc
import os
import random
import sys
import traceback

import torch
from capture.pieces import PIECES
from capture.runs import assert_same_outcome, both, on_cpu
from torch import nn

from support.training import sync

CALLS = 5  # Capture gives up on a frame after more variants in a row.


class Calling(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, h):
        return self.use(h)


def in_a_loop(use):
    def loop(h):
        for _ in range(2):
            h = use(h).tanh()
        return h

    return loop


def beside_a_residual(use):
    return lambda h: h + use(h)


def in_a_comprehension(use):
    return lambda h: torch.stack([use(h * scale) for scale in (1, 2)]).mean(0)


def in_a_try_block(use):
    def careful(h):
        try:
            return use(h)
        except ZeroDivisionError:
            return h

    return careful


def as_it_is(use):
    return use


SETTINGS = [as_it_is, Calling, in_a_loop, beside_a_residual, in_a_comprehension, in_a_try_block]


class Model(nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.first, self.last, self.uses = nn.Linear(4, 4), nn.Linear(4, 1), uses

    def forward(self, x):
        h = self.first(x)
        for use in self.uses:
            h = use(h)
            h = h / (1 + h.square().mean()).sqrt()  # Unlike tanh, this hides no difference.
        return self.last(h).square().sum()


def train(wrap, pieces, uses, changes_before_calls):
    """The loss, the gradients and the pieces' effects after each call."""
    model, results = wrap(Model(uses).to("xla")), []
    for changes in changes_before_calls:
        for change in changes:
            change()
        model.zero_grad()
        (loss := model(torch.randn(2, 4).to("xla"))).backward()
        sync()
        grads = [param.grad for param in model.parameters()]
        results.append(on_cpu([loss, grads, [piece.effects() for piece in pieces]]))
    return results


def check(seed):
    makers = random.Random(seed).sample(list(PIECES.values()), 1 + seed % 3)

    def program(wrap):
        choose, pieces = random.Random(seed), [make() for make in makers]
        uses = [choose.choice(SETTINGS)(piece.use) for piece in pieces]
        changes = [change for piece in pieces for change in piece.changes]
        rounds = [choose.sample(changes, min(len(changes), choose.randrange(3))) for _ in "1234"]
        return train(wrap, pieces, uses, [[], *rounds])

    is_whole = not any(make.reason for make in makers)
    print(seed, *(make.__name__ for make in makers))
    actual, expected, nodes = both(program, may_warn=not is_whole)
    assert_same_outcome(actual, expected)
    # Around anything that is left to Python, at least the two layers are recorded.
    is_cut = any(make.reason for make in makers if make is not PIECES["a_lazy_module"])
    assert nodes == 2 * CALLS if is_whole else nodes >= (4 if is_cut else 2) * CALLS, nodes


if __name__ == "__main__":
    # XLA:CPU runs out of memory mappings if it keeps thousands of programs.
    os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "32")
    first, count = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        if seed % 20 == 0:  # Each recording collects garbage.
            gc.collect()
            gc.freeze()
        try:
            check(seed)
        except Exception:
            traceback.print_exc(limit=-2, file=sys.stdout)
            failed.append(seed)
    print(f"{count - len(failed)} passed, {len(failed)} failed", *failed)
    sys.exit(bool(failed))
