"""Containers, iterators, generators and builtins."""

import collections
import functools
import itertools
import math
import operator
import types

import torch
from capture.pieces.registry import Piece, assigning, piece, storing


def fold(h, numbers):
    """Depends on the order of the numbers."""
    for number in numbers:
        h = h * 0.5 + number
    return h


@piece
def a_list():
    values = [1.0, 2.0]
    changes = [lambda: values.append(3.0), values.reverse, *storing(values, 0, 5.0)]
    return Piece(lambda h: fold(h, values), changes)


@piece
def a_list_that_is_edited():
    log, label = [0], ["a"]

    def use(h):
        log.append(label[0])
        del log[0]
        log.extend([1, 2])
        return h * len(log)

    return Piece(use, [*storing(label, 0, "b"), lambda: log.insert(0, 7)], lambda: list(log))


@piece
def a_list_that_changes_in_its_loop():
    start = [1.0, 2.0]

    def use(h):
        queue = list(start)
        for value in queue:
            if value < 2.5:
                queue.append(value + 2)
            h = h * 0.5 + value
        for place, (value, _) in enumerate(zip(queue, queue, strict=True)):
            queue[(place + 1) % len(queue)] += value
        return fold(h, queue)

    return Piece(use, storing(start, 0, 0.25, 3.0))


@piece
def two_lists_that_become_one():
    pair = [[1.0], [1.0]]

    def use(h):
        pair[0][0] = 3.0
        h = h * pair[1][0]
        pair[0][0] = 1.0
        return h

    return Piece(use, [lambda: pair.__setitem__(1, pair[0]), *storing(pair, 1, [1.0])])


@piece
def tuples_ranges_and_slices():
    parts = {"tuple": (1.0, 2.0, 3.0), "range": range(2), "slice": slice(1, None)}

    def use(h):
        first, *rest = parts["tuple"]
        for step in parts["range"]:
            h = h - step
        return fold(h * first, [*rest, *parts["tuple"][parts["slice"]], *iter(parts["range"])])

    changes = [("tuple", (3.0, 1.0)), ("range", range(1, 4)), ("slice", slice(0, 1))]
    return Piece(use, [storing(parts, *change)[0] for change in changes])


Point = collections.namedtuple("Point", "x y")


@piece
def a_named_tuple():
    box = [Point(1.0, 2.0)]

    def use(h):
        flipped = Point(y=box[0].x, x=box[0].y)
        return fold(h.max(1, keepdim=True).values + h, flipped)

    return Piece(use, storing(box, 0, Point(2.0, 1.0), Point(1.0, 4.0)))


def move_to_end(table, key):
    table[key] = table.pop(key)


def of_a_dictionary(walk):
    table = {1.0: 3.0, 2.0: 5.0}
    changes = [lambda: move_to_end(table, 1.0), *storing(table, 2.0, 4.0), *storing(table, 7.0, 1)]
    return Piece(lambda h: fold(h, walk(table)), changes)


@piece
def a_dictionary():
    return of_a_dictionary(lambda table: table)


@piece
def a_dictionary_that_is_copied():
    return of_a_dictionary(lambda table: list({**table}.values()) + list(dict(table)))


@piece
def keys_of_a_dictionary():
    return of_a_dictionary(lambda table: list(table.keys()))


@piece
def values_of_a_dictionary():
    return of_a_dictionary(lambda table: table.values())


@piece
def items_of_a_dictionary():
    return of_a_dictionary(lambda table: [key / value for key, value in table.items()])


@piece
def a_key_that_comes_and_goes():
    table = collections.OrderedDict(a=2.0)

    def use(h):
        return h * table.get("b", 1.0) + ("c" in table)

    return Piece(use, [*storing(table, "b", 3.0), *storing(table, "c", 0), table.clear])


@piece
def a_dictionary_that_is_filled():
    cache, key = {}, ["a"]

    def use(h):
        if key[0] not in cache:
            cache[key[0]] = h.detach().sum()
        return h + cache[key[0]]

    return Piece(use, [*storing(key, 0, "b"), cache.clear], lambda: dict(cache))


@piece
def methods_of_containers():
    values, table = [1.0, 2.0], {1.0: 2.0}

    def use(h):
        stack, entries = values.copy(), table.copy()
        stack.insert(0, stack.pop())
        stack += [stack.index(2.0), stack.__len__()]
        entries.update({3.0: entries.setdefault(4.0, 5.0)})
        tests = [stack == values, stack != values, stack == tuple(stack), h.shape == [2, 4]]
        return fold(h, [*stack, *entries, *tests, entries.pop(3.0)])

    return Piece(use, [values.reverse, *storing(table, 4.0, 1.0)])


@piece
def two_dictionaries_that_become_one():
    pair = [{"a": 1.0}, {"a": 1.0}]

    def use(h):
        pair[0]["a"] = 3.0
        h = h * pair[1]["a"]
        pair[0]["a"] = 1.0
        return h

    return Piece(use, [lambda: pair.__setitem__(1, pair[0])])


@piece
def numbers_that_are_equal_and_not_the_same():
    module = torch.nn.Module()
    module.pair, module.zero = (1, 2), 0.0

    def use(h):
        return h * isinstance(module.pair[0], int) + math.copysign(1, module.zero)

    return Piece(use, [*assigning(module, "pair", (1.0, 2)), *assigning(module, "zero", -0.0)])


@piece
def a_default_dictionary():
    counts, key = collections.defaultdict(list), ["a"]

    def use(h):
        counts[key[0]].append(1)
        return h * len(counts[key[0]])

    return Piece(use, [*storing(key, 0, "b"), counts.clear], lambda: dict(counts))


@piece
def a_read_only_mapping():
    table = {"a": 2.0}
    view = types.MappingProxyType(table)
    return Piece(lambda h: h * view["a"], storing(table, "a", 3.0, 0.5))


class Settings(dict):
    def doubled(self, key):
        return 2 * self[key]


@piece
def a_subclass_of_dict():
    settings = Settings(a=1.5)

    def use(h):
        settings.seen = True
        return h * settings.doubled("a") + len(settings)

    changes = [*storing(settings, "a", 0.5), *storing(settings, "b", 1)]
    return Piece(use, changes, lambda: vars(settings).pop("seen"))


@piece
def a_user_dict():
    table = collections.UserDict(a=1.5)

    def use(h):
        table.seen = True
        return h * table["a"]

    return Piece(use, storing(table, "a", 0.5, 2.0), lambda: vars(table).pop("seen"))


@piece
def sets():
    names, fixed = {"a", "b"}, [["a"]]

    def use(h):
        both = {"x", fixed[0][0]} | {"z"}
        both.add("y")
        names.add("y")
        h = h + len(set(fixed[0]) - {"a"}) + 3 * len(names - {"b"})
        return h * len(both) + ("b" in names) + 2 * ("a" in frozenset(fixed[0]))

    changes = [lambda: names.add("c"), lambda: names.discard("b")]
    return Piece(use, [*changes, *storing(fixed, 0, ["b"])])


@piece
def a_loop_over_a_new_set():
    values = [3, 1, 2, 1]
    return Piece(lambda h: fold(h, set(values)), storing(values, 0, 8, 0))


@piece
def a_loop_over_a_set_comprehension():
    values = [3, 1, 2, 1]
    return Piece(lambda h: fold(h, {x for x in values if x}), storing(values, 0, 8, 0))


@piece
def lazy_builtins():
    values, order = [1.0, -2.0, 3.0], []

    def double(value):
        order.append("double")
        return 2 * value

    def use(h):
        order.clear()
        doubled = map(double, itertools.islice(values, 2))
        for first, second in zip(doubled, itertools.chain(reversed(values), [0.0]), strict=False):
            order.append("use")
            h = fold(h, (first, second))
        pairs = iter([*values, 4.0])
        h = fold(h, [a - b for a, b in list(zip(pairs, pairs, strict=True))])
        return h + next(iter(values)) + functools.reduce(lambda a, b: a - b, values)

    return Piece(use, [*storing(values, 1, 2.0), values.reverse], lambda: list(order))


@piece
def a_generator():
    values, order = [1.0, 2.0, 3.0], []

    def numbers():
        for value in values:
            order.append("make")
            yield value

    def use(h):
        order.clear()
        for value in numbers():
            order.append("use")
            if value > 2.5:
                break
            h = h * 0.5 + value
        return h + sum(value for value in values if value > 1)

    return Piece(use, [values.reverse, *storing(values, 0, 0.5)], lambda: list(order))


@piece
def numbers_and_builtins():
    box = [5, -1.5]

    def use(h):
        whole, part = box
        tests = [all([whole, part]), any([whole > 5]), callable(part), issubclass(type(part), int)]
        numbers = [abs(part), *divmod(whole, 2), float(whole), int(part), max(box), min(box)]
        numbers += [
            whole**2,
            pow(whole, 2),
            round(part),
            math.sqrt(operator.index(whole)),
            isinstance(part, float),
            +part,
        ]
        bits = [whole & 3, whole | 2, whole ^ 1, whole << 1, whole >> 1, ~whole, whole % 3]
        tests += [whole < 6, whole <= 5, whole == 5, whole != 6, whole >= 6, not whole]
        tests += [part is None, part is not None]
        return fold(
            h, [*numbers, *bits, *tests, *sorted(box), *tuple(range(whole // 3))][slice(40)]
        )

    return Piece(use, [*storing(box, 0, 6, 0), *storing(box, 1, 2, True)])


@piece
def augmented_assignments():
    box = [5]

    def use(h):
        x = box[0]
        x += 3
        x -= 1
        x *= 3
        x //= 2
        x %= 7
        x **= 2
        x &= 30
        x |= 1
        x ^= 2
        x /= 4
        return h * x

    return Piece(use, storing(box, 0, 6, 9))


@piece
def text():
    box = ["a", 1]

    def use(h):
        name = f"{box[0]}_{box[1]:02d}" + str(box[1]) + format(box[1], "d") + "{}".format(*box)
        return h * len(name.split("_")) + name.startswith("a") + len(name)

    return Piece(use, [*storing(box, 0, "b_c"), *storing(box, 1, 100)])


@piece
def exceptions():
    table = {"a": 2.0}

    class Missing(Exception):
        pass

    def look_up(key):
        if key not in table:
            raise KeyError(key)
        return table[key]

    def use(h):
        try:
            return h * look_up("b")
        except Missing:
            return h
        except KeyError:
            return -h

    return Piece(use, [*storing(table, "b", 3.0), table.clear])
