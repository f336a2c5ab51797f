"""Other libraries' optimizers under `run`, and through `convert`."""

import copy
import pickle
import sys
import types
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim.libraries import table
from xla_optim.swap import constructors
from xla_optim.tools.profiler import remedies

from support import bitsandbytes_run as recorded
from support.training import assert_same, make_params, params_of, to_device, train, xla_counts

pytestmark = pytest.mark.xla  # The libraries are installed beside torch_xla.

SHAPES = recorded.SHAPES
ON_A_GPU = Path(__file__).parents[1] / "fixtures" / "libraries" / "bitsandbytes.pt"
BITSANDBYTES = [match.name for match in table.MATCHES if match.package == "bitsandbytes"]


@pytest.fixture(autouse=True)
def swapped(undoing_swaps):
    import bitsandbytes
    import lion_pytorch  # noqa: F401
    import schedulefree  # noqa: F401
    import torchao.optim  # noqa: F401

    xla_optim.swap_optimizers()
    yield
    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture
def bnb():
    return sys.modules["bitsandbytes.optim"]


def is_coded(optimizer):
    return ["second_moment_codes" in optimizer.state[x] for x in params_of(optimizer)]


def weights(optimizer):
    return [param.detach().cpu().float() for param in params_of(optimizer)]


def error_of(actual, expected, start):
    """For each tensor, as a share of the distance that it has moved."""
    return [
        float((a - b).norm() / (b - c).norm())
        for a, b, c in zip(actual, expected, start, strict=True)
    ]


def assert_trained_alike(ours, expected, coded):
    start = [x.detach() for x in make_params(SHAPES)]
    assert is_coded(ours) == coded
    for error, has_codes in zip(
        error_of(weights(ours), weights(expected), start), coded, strict=True
    ):
        assert error < (0.1 if has_codes else 2e-3)


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_becomes_ours_on_xla(name, bnb, capsys):
    kind = getattr(bnb, name)
    ours = kind(make_params(SHAPES, "xla"), **recorded.OPTIONS)
    assert isinstance(ours, kind) and isinstance(ours, xla_optim.AdamW)
    assert f"in place of bitsandbytes.optim.{name}" in capsys.readouterr().err
    expected = train(bnb.AdamW32bit(make_params(SHAPES), **recorded.OPTIONS), 4)
    assert type(expected) is bnb.AdamW32bit
    assert "which is swapped only on XLA" in capsys.readouterr().err
    train(ours, 2)
    with xla_counts() as counts:
        train(ours, 2, start=2)
    assert counts.compiles == counts.host_reads == 0
    assert_trained_alike(ours, expected, ["8bit" in name] * 2 + [False])


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit"])
def test_torchao_becomes_ours_on_xla(name):
    kind = getattr(sys.modules["torchao.optim"], name)
    assert type(kind(make_params(SHAPES))) is kind
    ours = kind(make_params(SHAPES, "xla"), **recorded.OPTIONS, block_size=256)
    expected = getattr(torch.optim, name[:-4])(make_params(SHAPES), **recorded.OPTIONS)
    for optimizer in (ours, expected):
        train(optimizer, 4, after=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step)
    assert_trained_alike(ours, expected, [True, False, False])


def test_torchaos_checkpoint_loads():
    kind = sys.modules["torchao.optim"].AdamW8bit
    with torch.compiler.set_stance("force_eager"):
        theirs = train(kind(make_params(SHAPES), **recorded.OPTIONS), 3)
        ours = kind([to_device(x.detach(), "xla").requires_grad_() for x in params_of(theirs)])
        ours.load_state_dict(theirs.state_dict())
        assert_trained_alike(
            train(ours, 2, start=3), train(theirs, 2, start=3), [True, False, False]
        )


def test_overridden_and_small_tensors_keep_float32_beside_16_bit_weights(bnb):
    params = make_params([(64, 64), (64, 64), (9,)], "xla", torch.bfloat16)
    ours = bnb.AdamW(params, optim_bits=8)
    manager = bnb.GlobalOptimManager.get_instance()
    manager.register_module_override(
        types.SimpleNamespace(weight=params[0]), "weight", {"optim_bits": 32}
    )
    train(ours, 2)
    assert ours.param_groups[0].keys().isdisjoint({"state_bits", "float_state"})
    reloaded = bnb.AdamW(params, optim_bits=8)
    reloaded.load_state_dict(copy.deepcopy(ours.state_dict()))
    for optimizer in (reloaded, pickle.loads(pickle.dumps(ours)), xla_optim.convert(ours)):
        assert is_coded(train(optimizer, 1)) == [False, True, False]
        assert {optimizer.state[x]["exp_avg"].dtype for x in params_of(optimizer)[::2]} == {
            torch.float32
        }


def test_an_override_that_we_cannot_follow_is_not_ignored(bnb):
    params = make_params(SHAPES, "xla")
    ours = bnb.AdamW8bit(params)
    bnb.GlobalOptimManager.get_instance().override_config(params[0], "lr", 0.5)
    with pytest.raises(RuntimeError, match=r"has lr=0\.5 for a parameter"):
        train(ours, 1)
    assert not ours.state


@pytest.mark.parametrize("way", ["run", "moved later", "convert", "our class"])
def test_a_run_moves_from_bitsandbytes_on_a_gpu(way, bnb):
    record = torch.load(ON_A_GPU)
    params = [to_device(x, "xla").requires_grad_() for x in record["weights"]]
    if way == "our class":
        ours = xla_optim.AdamW(params)
    else:
        ours = bnb.AdamW8bit(params if way == "run" else make_params(SHAPES))
    schedule = torch.optim.lr_scheduler.ConstantLR(ours, 1.0)
    ours.load_state_dict(record["optimizer"])
    if way == "convert":
        ours = xla_optim.convert(ours)
    ours.param_groups[0]["params"], old = params, params_of(ours)  # As accelerate moves them.
    for before, after in zip(old, params, strict=True):
        ours.state[after] = ours.state.pop(before)
    train(ours, recorded.STEPS, start=recorded.STEPS, after=schedule.step)
    assert isinstance(ours, xla_optim.AdamW)
    assert is_coded(ours) == [way != "our class"] * 2 + [False]
    *coded, exact = error_of(weights(ours), record["later weights"], record["weights"])
    # Each kind of 8-bit code adds noise of its own. Without the moments the error is above 0.5.
    assert max(coded) < (0.1 if way == "our class" else 0.15) and exact < 2e-3


def test_lion_and_schedule_free_are_swapped_on_any_device(device):
    def run(kind, device):
        optimizer = kind(make_params([(5, 3), (7,)], device), lr=0.01, weight_decay=0.1)
        getattr(optimizer, "train", int)()
        getattr(train(optimizer, 4), "eval", int)()
        return optimizer

    kinds = sys.modules["lion_pytorch"].Lion, sys.modules["schedulefree"].AdamWScheduleFree
    swapped = [run(kind, device) for kind in kinds]
    constructors.swapped.clear()
    for kind, ours in zip(kinds, swapped, strict=True):
        theirs = run(kind, "cpu")
        assert (
            type(theirs) is kind
            and isinstance(ours, kind)
            and isinstance(ours, xla_optim.Optimizer)
        )
        torch.testing.assert_close(weights(ours), weights(theirs))
    assert swapped[1].param_groups[0]["k"] == 4


def test_each_optimizer_that_is_kept_gets_one_line(capsys):
    class Mine(torch.optim.AdamW):
        pass

    lion = sys.modules["lion_pytorch"].Lion
    for build in (Mine, lambda x: lion(x, decoupled_weight_decay=True), xla_optim.Lion) * 2:
        train(build(make_params([(3,)])), 2)
    torch.optim.LBFGS(make_params([(3,)])).step(lambda: 0.0)
    train(torch.optim.Muon(make_params([(3, 3)])), 1)
    assert capsys.readouterr().err.replace("xla-optim: ", "").splitlines() == [
        f"keeping {__name__}.Mine, which is a subclass of torch.optim.AdamW, and may "
        "compute something else",
        "keeping lion_pytorch.Lion, which divides its weight decay by the first learning rate",
        "keeping torch.optim.lbfgs.LBFGS, because its line search and stopping tests read "
        "values back and loop on them",
        "using xla_optim.Muon in place of torch.optim.Muon",
    ]


FRESH = """
import torch

class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})
"""


def test_a_new_library_is_one_entry_of_the_table(tmp_path, monkeypatch):
    (tmp_path / "fresh.py").write_text(FRESH)
    monkeypatch.syspath_prepend(tmp_path)
    from fresh import Descent

    unswapped = Descent(make_params([(3,)]), lr=0.5)
    table.MATCHES.append(table.Match("fresh", "Descent", "SGD", prefix="Fresh"))
    try:
        assert "xla_optim.SGD" in remedies.for_optimizer(Descent)
        xla_optim.swap_optimizers()
        for ours in (Descent(make_params([(3,)]), lr=0.5), xla_optim.convert(unswapped)):
            assert isinstance(ours, xla_optim.SGD)
            assert_same(train(ours, 2), train(torch.optim.SGD(make_params([(3,)]), lr=0.5), 2))
    finally:
        table.MATCHES.pop()
