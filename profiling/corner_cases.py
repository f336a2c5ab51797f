"""Times the uses in which a fixed cost could make us slower than what a user already has.

Each figure is our time on the CPU over that of torch.optim's best form, or of the authors' package.
"""

import argparse
import copy
import functools
import itertools
import random
import statistics
import time

import schedulefree
import torch

import xla_optim
from native import SETS, median_ms, parameters

ADAMW = {
    "ours": xla_optim.AdamW,
    "loop": torch.optim.AdamW,
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
}


def model(size):
    return parameters(SETS["small"] * size, "cpu")


def recurring(actions, rounds=15):
    return median_ms(actions, rounds, "cpu")


def once(prepare, kinds, rounds=5):
    """`prepare(kind)` gives an action that is timed a single time."""
    times = {name: [] for name in kinds}
    for _, (name, kind) in itertools.product(range(rounds), kinds.items()):
        action = prepare(kind)
        start = time.perf_counter()
        action()
        times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(found) for name, found in times.items()}


def both(name):
    return {"ours": getattr(xla_optim, name), "torch": getattr(torch.optim, name)}


def stepped(kind, size):
    (optimizer := kind(model(size))).step()
    return optimizer


def sparse(name, size, **options):
    """torch's sparse momentum grows with every step, so it is timed after 100."""

    def action(kind):
        table = torch.nn.Parameter(torch.randn(200_000 * size, 64))
        optimizer, rows = kind([table], lr=0.01, **options), torch.randint(len(table), (8, 1, 1024))
        grads = [torch.sparse_coo_tensor(x, torch.randn(1024, 64), table.shape) for x in rows]

        def step(grads=itertools.cycle(grads)):  # noqa: B008
            table.grad = next(grads)
            optimizer.step()

        for _ in range(90 if kind is torch.optim.SGD else 1):
            step()
        return step

    return recurring({key: action(kind) for key, kind in both(name).items()}, 9)


def experts(size):
    def action(kind):
        optimizer, choose = stepped(kind, size), random.Random(0)
        params = optimizer.param_groups[0]["params"]
        grads = [param.grad for param in params]

        def step():
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad if choose.random() < 0.5 else None
            optimizer.step()

        return step

    return recurring({name: action(kind) for name, kind in ADAMW.items()})


def mode_switches(size):
    def action(kind):
        (optimizer := kind(model(size))).train()
        optimizer.step()
        optimizer.step()
        return lambda: (optimizer.eval(), optimizer.train())

    kinds = {"ours": xla_optim.AdamWScheduleFree, "authors": schedulefree.AdamWScheduleFree}
    return recurring({name: action(kind) for name, kind in kinds.items()})


def averaged(size):
    optimizer = stepped(functools.partial(xla_optim.AdamW, ema_decay=0.9), size)
    params = optimizer.param_groups[0]["params"]
    averages = [optimizer.state[param]["ema"] for param in params]

    def ours():
        with optimizer.averaged():
            pass

    @torch.no_grad()
    def by_hand():
        for values in (averages, [param.clone() for param in params]):
            for param, value in zip(params, values, strict=True):
                param.copy_(value)

    return recurring({"ours": ours, "by hand": by_hand})


def one_for_each(kind, size):
    optimizers = [kind([param]) for param in model(size)]
    return lambda: [optimizer.step() for optimizer in optimizers]


def constructing(kind, size):
    params = model(size)
    return lambda: [kind([param]) for param in params]


def loops(size):
    return recurring({k: x(model(size), foreach=False).step for k, x in both("AdamW").items()})


def compiled(size):
    def action(kind):
        optimizer = kind(parameters([(100, 100)] * 4 * size, "cpu"))
        return torch.compile(lambda: optimizer.step())

    return recurring({name: action(kind) for name, kind in both("AdamW").items()}, 50)


def tiny(size):
    kinds = both("SGD") | {"foreach": functools.partial(torch.optim.SGD, foreach=True)}
    return recurring(
        {k: x(parameters([(4,)] * 4 * size, "cpu")).step for k, x in kinds.items()}, 300
    )


def loading(kind, size):
    saved = copy.deepcopy(stepped(kind, size).state_dict())
    return functools.partial(kind(model(size)).load_state_dict, saved)


def after_a_load(kind, size):
    (load := loading(kind, size))()
    return load.func.__self__.step


def many_shapes(size):
    starts = itertools.count(2)

    def prepare(kind):
        rows = next(starts)  # So that no shape has been seen before.
        return kind(parameters([(rows, 2 + x) for x in range(600 * size)], "cpu")).step

    return once(prepare, both("Adafactor"), 1)


def each_adamw(prepare):
    return lambda size: once(functools.partial(prepare, size=size), ADAMW)


ROWS = {
    "sparse SGD with momentum": functools.partial(sparse, "SGD", momentum=0.9),
    "sparse SGD": functools.partial(sparse, "SGD"),
    "sparse Adagrad": functools.partial(sparse, "Adagrad"),
    "other gradients on every step": experts,
    "schedule-free's eval() and train()": mode_switches,
    "averaged()": averaged,
    "a step of one optimizer for each parameter": lambda size: recurring(
        {name: one_for_each(kind, size) for name, kind in ADAMW.items()}, 5
    ),
    "foreach=False": loops,
    "torch.compile, on four tensors": compiled,
    "SGD on four tiny tensors": tiny,
    "constructing one optimizer for each parameter": each_adamw(constructing),
    "the first step": each_adamw(lambda kind, size: kind(model(size)).step),
    "the first step after a load": each_adamw(after_a_load),
    "Adafactor's first step with 600 shapes": many_shapes,
    "state_dict()": each_adamw(lambda kind, size: stepped(kind, size).state_dict),
    "load_state_dict()": each_adamw(loading),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows that have one of these")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    args = parser.parse_args()
    print("| ours / the best peer |", *(f"at {size}x the usual size |" for size in args.sizes))
    for title, measure in ROWS.items():
        if not args.words or any(word in title for word in args.words):
            found = [(times.pop("ours"), min(times.values())) for times in map(measure, args.sizes)]
            print(f"| {title} |", *(f"{a / b:.2f}x ({a:.3g} ms) |" for a, b in found), flush=True)
