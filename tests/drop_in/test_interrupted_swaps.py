"""Ctrl-C while weights are swapped leaves all of the old ones, or all of the new."""

import random
import sys

import pytest
import torch

import xla_optim

from support.training import make_params, params_of, sync, train

PACKAGE = xla_optim.__path__[0]


def interrupt(action, at=None):
    """Raises at one of the places where Python looks for signals, and counts those."""
    places = 0

    def on_event(frame, event, _):
        nonlocal places
        code = frame.f_code  # Python would ignore an interrupt while it closes a generator.
        is_ours = code.co_filename.startswith(PACKAGE) and code.co_name != "<genexpr>"
        if event in ("call", "c_return") and is_ours:
            places += 1
            if places == at:
                raise KeyboardInterrupt

    with torch.enable_grad():
        sys.setprofile(on_event)
        try:
            action()
        except KeyboardInterrupt as error:
            return error  # Like a handler, it keeps the interrupted frames alive.
        finally:
            sys.setprofile(None)
    return places


def moments(action):
    total = interrupt(action)
    drawn = random.Random(0).choices(range(1, total + 1), k=max(0, 200 - total))
    return random.Random(1).sample([*range(1, total + 1), *drawn], max(200, min(total, 400)))


def weights(optimizer):
    sync()
    return [param.detach().cpu().tolist() for param in params_of(optimizer)]


def test_averaged(device):
    optimizer = train(xla_optim.SGD(make_params([(3,)] * 4, device), lr=0.1, ema_decay=0.5), 3)
    before = weights(optimizer)

    def block():
        with optimizer.averaged():
            pass

    for at in moments(block):
        error = interrupt(block, at)
        assert isinstance(error, KeyboardInterrupt) and weights(optimizer) == before, at
        assert not xla_optim.state.weights.is_reserved(params_of(optimizer)), at
    with optimizer.averaged():
        assert weights(optimizer) != before
    assert weights(train(optimizer, 1)) != before


@pytest.mark.parametrize("switch", ["eval", "train"])
def test_schedule_free(switch, device):
    optimizer = xla_optim.AdamWScheduleFree(make_params([(3,)] * 4, device), lr=0.1)
    optimizer.train()
    by_mode = {True: weights(train(optimizer, 3))}
    optimizer.eval()
    by_mode[False] = weights(optimizer)
    assert by_mode[True] != by_mode[False]
    go, go_back = (
        getattr(optimizer, switch),
        getattr(optimizer, {"eval": "train"}.get(switch, "eval")),
    )
    go_back()
    for at in moments(go):
        go_back()
        assert isinstance(interrupt(go, at), KeyboardInterrupt), at
        assert weights(optimizer) == by_mode[optimizer.param_groups[0]["train_mode"]], at
    optimizer.train()
    assert weights(optimizer) == by_mode[True]
