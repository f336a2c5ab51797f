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


@refused
def a_cache_that_reorders_itself():
    cache, box = collections.OrderedDict(a=1.0, b=2.0), ["a"]

    def use(h):
        cache.move_to_end(box[0])
        return fold(h, cache.values())

    return Piece(use, storing(box, 0, "b", "a"), lambda: list(cache))


@refused
def operators_that_change_containers():
    names, values = {"a", "b", "c"}, [1]

    def use(h):
        fewer, more = names, values
        fewer -= {"a"}
        more *= 2
        del more[3:]
        return h * len(fewer) + len(more)

    return Piece(use, [lambda: names.add("a"), values.pop], lambda: [sorted(names), list(values)])


@refused
def a_list_that_changes_in_a_reversed_loop():
    def use(h):
        levels, place = [h, 2 * h, 3 * h], 2
        for level in reversed(levels):
            place -= 1
            levels[place] = levels[place] + level
        return sum(levels)

    return Piece(use, [])


@refused
def a_dictionary_that_changes_in_its_loop():
    def use(h):
        table = {"a": 1.0, "b": 2.0}
        for value in table.values():
            table["b"] += value
            h = h * value
        return h

    return Piece(use, [])


@refused
def a_dictionary_that_is_its_own_attributes():
    class Config(dict):
        def __init__(self):
            super().__init__(scale=1.0)
            self.__dict__ = self

    config = Config()

    def use(h):
        config["scale"] += 0.5
        return h * config.scale

    return Piece(use, storing(config, "scale", 4.0), lambda: dict(config))


@refused
def an_attribute_that_is_deleted():
    module = nn.Identity()
    module.cache, module.later = 0, 0

    def use(h):
        if hasattr(module, "cache"):
            del module.cache
        module.cache = 1
        return h + 1

    return Piece(use, [], lambda: list(vars(module)))


@refused
def a_generator_that_is_dropped_inside_a_block():
    def detached(h):
        with torch.no_grad():
            yield h * 2
            yield h * 3

    return Piece(lambda h: next(detached(h)) + h, [], torch.is_grad_enabled)


@refused
def an_object_with_a_finalizer():
    log = []

    class Scope:
        def __del__(self):
            log.append("gone")

    return Piece(lambda h: h + bool(Scope()), [log.clear], lambda: list(log))


@refused
def ops_that_pass_their_tensor_on():
    x = torch.ones(4).to("xla")
    x.scale = 3.0

    def use(h):
        h = h * (2 if nn.functional.dropout(h, 0.5, False) is h else 3)
        return h * getattr(x.float(), "scale", 1.0)

    return Piece(use, storing(vars(x), "scale", 2.0))


@refused
def a_class_that_looks_at_the_object():
    return Piece(lambda h: h * (2 if isinstance(h, torch.FloatTensor) else 3), [])


@piece(reason=Reason.HANDLED_ERROR)
def an_error_that_depends_on_values():
    matrix = torch.eye(4).to("xla")

    def use(h):
        try:
            return h @ torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return -h

    return Piece(use, [matrix.neg_, matrix.neg_])
