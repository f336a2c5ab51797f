"""Python that is not on the allow-list, much of which Dynamo would get wrong."""

import array
import collections
import functools
import itertools
import random

import numpy as np
import torch
from capture.pieces.containers import fold
from capture.pieces.registry import Piece, piece, storing
from torch import nn

from xla_optim.capturing.obstacles import Reason

refused = piece(reason=Reason.NOT_ALLOWED)


@refused
def a_generator_of_random_numbers():
    generator = random.Random(7)
    return Piece(lambda h: h * generator.randint(1, 9), [lambda: generator.seed(1)])


@refused
def the_global_random_numbers():
    random.seed(3)
    return Piece(lambda h: h * random.random(), [lambda: random.seed(1)], random.random)


@refused
def a_cached_function():
    @functools.lru_cache
    def noise(size):
        return torch.rand(size).to("xla")

    return Piece(lambda h: h + noise(4), [noise.cache_clear], lambda: noise.cache_info().hits)


@refused
def a_tensor_of_some_size():
    return Piece(lambda h: h + torch.Tensor(h.size()).fill_(2).to(h.device), [])


@refused
def a_masked_weight():
    layer, mask = nn.Linear(4, 4).to("xla"), torch.eye(4).to("xla")
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def use(h):
        layer.weight.data *= mask
        return layer(h)

    return Piece(use, [optimizer.step, optimizer.step], lambda: layer.weight)


@refused
def a_tensor_that_changes_its_shape():
    return Piece(lambda h: (h + 1).t_().unsqueeze_(0)[0].T, [])


@refused
def strides():
    return Piece(lambda h: h * (h.T + 1).stride(0), [])


@refused
def a_hook_on_a_result():
    seen = []

    def use(h):
        h.register_hook(lambda grad: seen.append(1) or 2 * grad)
        return h + 1

    return Piece(use, [seen.clear], lambda: len(seen))


@refused
def an_attribute_that_is_put_on_a_tensor():
    x = torch.ones(4).to("xla")

    def use(h):
        x.note = getattr(x, "note", 0) + 1
        return h * x.note

    return Piece(use, storing(vars(x), "note", 5), lambda: x.note)


@refused
def a_loop_over_a_set():
    box = [3]
    return Piece(lambda h: fold(h, {box[0], 1, 2}), storing(box, 0, 0))


@piece(reason=Reason.BEYOND_DYNAMO)
def iterators_that_last():
    count, cycle, numbers = itertools.count(1), itertools.cycle([1, 2]), iter(list(range(99)))
    return Piece(lambda h: h * next(count) + next(cycle) + next(numbers), [lambda: next(count)])


@refused
def a_generator_that_outlives_the_call():
    kept, order = [], []

    def numbers():
        for value in range(99):
            order.append(value)
            yield value

    def use(h):
        kept[:] = [numbers()]
        return h + next(kept[0])

    return Piece(use, [lambda: kept and next(kept[0])], lambda: list(order))


@refused
def a_deque():
    window = collections.deque([1.0], maxlen=2)

    def use(h):
        window.append(window[0] + 1)
        return fold(h, window)

    return Piece(use, [window.rotate], lambda: list(window))


@refused
def the_truth_of_containers_from_c():
    counts, numbers = collections.Counter(), array.array("i")

    def use(h):
        return (h if counts else -h) + (1 if numbers else 2)

    return Piece(use, [lambda: counts.update("a"), lambda: numbers.append(1)])


@refused
def a_numpy_array():
    values = np.ones(2)
    return Piece(lambda h: h * float(values.sum()), storing(values, 0, 3.0))


@refused
def a_function_that_claims_to_be_constant():
    box = [2.0]
    read = torch.compiler.assume_constant_result(lambda: box[0])
    return Piece(lambda h: h * read(), storing(box, 0, 3.0))


@refused
def a_function_that_asks_to_be_in_the_graph():
    calls = []

    @torch.compiler.allow_in_graph
    def noted(h):
        calls.append(1)
        return h * len(calls)

    return Piece(lambda h: noted(h), [calls.clear], lambda: len(calls))


@refused
def a_lazy_module():
    layer = nn.LazyLinear(4, device="xla:0")
    return Piece(lambda h: layer(h), [], lambda: layer.weight)


@piece(reason=Reason.READ)
def an_assertion_on_a_tensor():
    def use(h):
        assert h.isfinite().all(), "finite"
        return h + 1

    return Piece(use, [])


@piece(reason=Reason.READ)
def a_mask_as_an_index():
    return Piece(lambda h: h + h[h > 0].sum(), [])


@piece(reason=Reason.CPU_FALLBACK)
def an_op_on_the_cpu_that_writes_its_weight():
    table, rows = nn.Embedding(4, 4, max_norm=0.5).to("xla"), torch.tensor([1, 2]).to("xla")
    optimizer = torch.optim.SGD(table.parameters(), lr=1.0)
    return Piece(
        lambda h: h * table(rows + 1) + table(rows), [optimizer.step] * 2, lambda: table.weight
    )
