"""SPMD and FSDPv2 on four CPU devices, against torch.optim."""

import copy
import itertools
import os
import re
import sys
from pathlib import Path

FOLDER = Path(sys.argv[2])
os.environ["XLA_FLAGS"] += (
    f" --xla_dump_to={FOLDER}/hlo --xla_dump_hlo_as_text --xla_cpu_enable_fast_math=false"
)

import pytest  # noqa: E402
import torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import torch_xla  # noqa: E402
import torch_xla.distributed.spmd as xs  # noqa: E402
import torch_xla.runtime as xr  # noqa: E402
from torch.nn.utils import clip_grad  # noqa: E402
from torch_xla.experimental import distributed_checkpoint as xc  # noqa: E402
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel  # noqa: E402

import xla_optim  # noqa: E402

from support import cases  # noqa: E402
from support.host_memory import assert_state_is_not_built_up  # noqa: E402
from support.training import (  # noqa: E402
    assert_same,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    train,
    xla_counts,
)

xr.use_spmd()
GRID = xs.Mesh([0, 2, 1, 3], (2, 2), ("x", "y"))
LINE = xs.Mesh([0, 1, 2, 3], (4, 1), ("x", "y"))
SHAPES, SPECS = (
    [(8, 12), (8, 12), (4, 8), (4, 4)],
    [("x", "y"), (None, "x"), ("x", None), (None, None)],
)
spec_of = torch_xla._XLAC._get_xla_sharding_spec


def sharded(tensors, mesh):
    moved = [tensor.detach().to("xla") for tensor in tensors]
    for tensor, spec in zip(moved, SPECS, strict=True):
        xs.mark_sharding(tensor, mesh, spec)
    return moved


def sharded_params(mesh=GRID, dtype=torch.float32):
    return [x.requires_grad_() for x in sharded(make_params(SHAPES, dtype=dtype), mesh)]


def train_sharded(optimizer, steps, mesh=GRID):
    params = params_of(optimizer)
    sources = make_params(SHAPES, dtype=params[0].dtype)
    for step in steps:
        give_grads(sources, step)
        for param, grad in zip(params, sharded([x.grad for x in sources], mesh), strict=True):
            param.grad = grad
        optimizer.step()
        torch_xla.sync(wait=True)  # Shards cannot be read while a step is in flight.
    return optimizer


def assert_sharded_like_params(optimizer):
    for param in params_of(optimizer)[:3]:
        tiles = xs.XLAShardedTensor(param.detach()).local_shards[0].data.shape
        assert tiles != param.shape
        for key, tensor in optimizer.state[param].items():
            if tensor.shape == param.shape:
                assert spec_of(tensor) == spec_of(param), (key, spec_of(tensor), spec_of(param))
            elif tensor.ndim:
                shard = xs.XLAShardedTensor(tensor).local_shards[0].data.shape
                # TransformersAdafactor's factors have dropped the other axis.
                own = tiles if tensor.ndim == param.ndim else [tiles[key.endswith("_col")]]
                assert list(shard) == list(map(min, tensor.shape, own)), (key, shard)


def newest_collectives():
    text = max(FOLDER.glob("hlo/*after_optimizations.txt")).read_text()
    return set(re.findall(r" (all-gather|all-to-all|all-reduce|collective-permute)[-a-z]*\(", text))


def every_rule():
    for case in cases.ONE_EACH:
        ours = case.ours(sharded_params())
        with xla_counts() as counts:
            train_sharded(ours, range(3))
        assert (counts.compiles, counts.host_reads, counts.executions) == (1, 0, 3), (case, counts)
        needed = {"all-reduce"} if case.name == "Prodigy" else set()
        assert not case.elementwise or newest_collectives() == needed, (case, newest_collectives())
        assert_sharded_like_params(ours)
        actual, expected = snapshot(ours), snapshot(train(case.reference(make_params(SHAPES)), 3))
        for entry, key in itertools.product(
            actual["state"].values(), ours.rule.flat_in_checkpoints
        ):
            entry[key] = entry[key].flatten()  # Sharded entries keep their shape.
        assert_same(actual, expected, **case.tolerance)


def clipping():
    params, expected = sharded_params(), make_params(SHAPES)
    give_grads(expected, 0)
    for param, grad in zip(params, sharded([x.grad for x in expected], GRID), strict=True):
        param.grad = grad
    before = [spec_of(param.grad) for param in params[:3]]
    norm = xla_optim.clip_grad_norm_(params, 1.0)
    torch_xla.sync(wait=True)
    torch.testing.assert_close(norm.cpu(), clip_grad.clip_grad_norm_(expected, 1.0))
    assert [spec_of(param.grad) for param in params[:3]] == before
    torch.testing.assert_close([x.grad.cpu() for x in params], [x.grad for x in expected])


def features():
    meshes = xs.Mesh.get_op_sharding.cache_info().currsize
    for _ in range(3):
        xla_optim.Adafactor(sharded_params()).init_state()
    assert xs.Mesh.get_op_sharding.cache_info().currsize == meshes
    for name, mode in (
        ("AdamW", {"rounding": "stochastic"}),
        ("Adafactor", {"master_weights": True}),
    ):
        kind, options = (
            getattr(xla_optim, name),
            {"max_grad_norm": 1.0, "skip_nonfinite": True, **mode},
        )
        ours = kind(sharded_params(dtype=torch.bfloat16), **options)
        ours.init_state()
        assert_sharded_like_params(ours)
        with xla_counts() as counts:
            train_sharded(ours, range(3))
        assert (counts.compiles, counts.host_reads) == (1, 0), counts
        assert name != "AdamW" or newest_collectives() == {"all-reduce"}, newest_collectives()
        assert_sharded_like_params(ours)
        whole = train(kind(make_params(SHAPES, dtype=torch.bfloat16), **options), 3)
        torch.testing.assert_close(ours.grad_norm.cpu(), whole.grad_norm)
        assert_same(ours, whole, rtol=2**-7, atol=1e-5)


def fsdp_v2():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    mesh, results = xs.Mesh([0, 1, 2, 3], (4, 1), ("fsdp", "model")), []
    for kind in (xla_optim.AdamW, torch.optim.AdamW):
        wrapped = SpmdFullyShardedDataParallel(copy.deepcopy(model).to("xla"), mesh=mesh)
        optimizer = kind(wrapped.parameters(), lr=0.01)
        with xla_counts() as counts:
            for step in range(4):
                inputs = torch.linspace(-1, step, 64).view(8, 8).to("xla")
                xs.mark_sharding(inputs, mesh, ("fsdp", None))
                optimizer.zero_grad()
                wrapped(inputs).square().mean().backward()
                optimizer.step()
                sync()
        results.append((optimizer, counts))
    (ours, our_counts), (reference, their_counts) = results
    assert our_counts.compiles <= their_counts.compiles and our_counts.host_reads == 0, results
    for param in params_of(ours):
        assert "devices=" in spec_of(param) == spec_of(ours.state[param]["exp_avg"])
    assert_same(ours, reference, rtol=1e-4)


def sharded_state():
    shapes = [(8, 12), (6, 8), (3, 5), (4,)]
    options = {"master_weights": True, "ema_decay": 0.9, "max_grad_norm": 1.0, "lr": 0.01}

    def build():
        params = [
            x.detach().to("xla").requires_grad_() for x in make_params(shapes, dtype=torch.bfloat16)
        ]
        return xla_optim.AdamW(params, **options)

    def check(optimizer):
        torch_xla.sync(wait=True)
        for param, share in zip(params_of(optimizer), (4, 4, 1, 4), strict=True):
            assert "devices=" not in spec_of(param)
            for key in ("exp_avg", "exp_avg_sq", "master_weight", "ema"):
                state = optimizer.state[param][key]
                if share == 1:
                    assert "devices=" not in spec_of(state)
                else:
                    sizes = [x.data.numel() for x in xs.XLAShardedTensor(state).local_shards]
                    assert sizes == [param.numel() // share] * 4, (key, sizes)

    whole, ours, late, loaded = train(build(), 4), build(), train(build(), 1), build()
    for optimizer in (ours, late, loaded):
        optimizer.shard_state(LINE, "x")
    ours.init_state()
    check(ours)
    with xla_counts() as counts:
        train(ours, 4)
    assert (counts.compiles, counts.host_reads) == (1, 0), counts
    loaded.load_state_dict(whole.state_dict())
    with ours.averaged():
        sync()
    for optimizer in (ours, train(late, 3, start=1), loaded):
        check(optimizer)
    assert_same(ours, whole, rtol=2**-7)
    assert_same(late, whole, rtol=2**-7)
    with pytest.raises(ValueError, match=r"no axis 'data'. It has \('x', 'y'\)"):
        ours.shard_state(LINE, "data")


def checkpoints():
    def save(optimizer, path):
        contents = {
            "optimizer": optimizer.state_dict(),
            "params": dict(enumerate(params_of(optimizer))),
        }
        dcp.save(contents, checkpoint_id=path, planner=xc.SPMDSavePlanner())

    def load(optimizer, path):
        contents = {
            "optimizer": optimizer.state_dict(),
            "params": dict(enumerate(params_of(optimizer))),
        }
        with torch.no_grad():
            dcp.load(contents, checkpoint_id=path, planner=xc.SPMDLoadPlanner())
        optimizer.load_state_dict(contents["optimizer"])
        torch_xla.sync(wait=True)  # Loading an unsharded parameter leaves a copy pending.

    for case in cases.IN_TORCH:
        first = train_sharded(case.ours(sharded_params()), range(2))
        with xla_counts() as counts:
            first.state_dict()
        assert counts.compiles == 0, (case, counts)
        twin = case.ours(sharded_params())
        with xla_counts() as counts:
            twin.load_state_dict(first.state_dict())
        assert counts.compiles <= 1 and not (counts.compiles and newest_collectives()), case
        assert_sharded_like_params(twin)
        save(first, FOLDER / case.name)
        own = {"optimizer": first.state_dict()}
        dcp.load(own, checkpoint_id=FOLDER / case.name, planner=xc.SPMDLoadPlanner())
        first.load_state_dict(own["optimizer"])
        with xla_counts() as counts:
            train_sharded(first, range(2, 4))
        assert (counts.compiles, counts.host_reads) == (0, 0), (case, counts)

        for mesh in (GRID, LINE):
            resumed = case.ours(sharded_params(mesh))
            resumed.init_state()
            load(resumed, FOLDER / case.name)
            assert_sharded_like_params(resumed)
            with xla_counts() as counts:
                train_sharded(resumed, range(2, 4), mesh)
            assert counts.compiles <= 1 and counts.host_reads == 0, (case, counts)
            assert_same(
                resumed, first, **({"rtol": 0, "atol": 0} if mesh is GRID else case.tolerance)
            )

        # To torch.optim on the CPU through the same files, and back as a plain state dict.
        theirs = train(case.reference(make_params(SHAPES)), 1)
        load(theirs, FOLDER / case.name)
        back = case.ours([x.requires_grad_() for x in sharded(snapshot(theirs)["params"], GRID)])
        back.load_state_dict(theirs.state_dict())
        assert_sharded_like_params(back)
        assert_same(train_sharded(back, range(2, 4)), train(theirs, 2, start=2), **case.tolerance)


def eight_bits():
    """Codes shard like their parameter, move to another mesh, and convert to floats and back."""

    def build(params, **options):
        return xla_optim.AdamW(params, lr=0.1, **options)

    def assert_close_to(optimizer, expected):
        # The noise is the same, so only a last bit can make a rare code differ.
        found = snapshot(optimizer)
        torch.testing.assert_close(found["params"], expected["params"], rtol=0, atol=0.02)
        pairs = zip(found["state"].values(), expected["state"].values(), strict=True)
        assert (
            sum(int((a["first_moment_codes"] != b["first_moment_codes"]).sum()) for a, b in pairs)
            < 5
        )

    first, path = build(sharded_params(), state_bits=8), FOLDER / "eight"
    with xla_counts() as counts:
        train_sharded(first, range(3))
    assert (counts.compiles, counts.host_reads, newest_collectives()) == (1, 0, set()), counts
    assert_sharded_like_params(first)
    dcp.save(first.state_dict(), checkpoint_id=path, planner=xc.SPMDSavePlanner())
    params = [x.requires_grad_() for x in sharded(snapshot(first)["params"], LINE)]
    resumed = build(params, state_bits=8)
    resumed.init_state()
    contents = resumed.state_dict()
    dcp.load(contents, checkpoint_id=path, planner=xc.SPMDLoadPlanner())
    resumed.load_state_dict(contents)
    assert_sharded_like_params(resumed)
    whole = train(build(make_params(SHAPES), state_bits=8), 5)
    assert_close_to(train_sharded(resumed, range(3, 5), LINE), snapshot(whole))

    floats, codes = build(params), build(params, state_bits=8)
    floats.load_state_dict(resumed.state_dict())
    codes.load_state_dict(floats.state_dict())
    for optimizer, key in ((floats, "exp_avg_sq"), (codes, "second_moment_codes")):
        assert spec_of(optimizer.state[params[0]][key]) == spec_of(params[0])

    replicated = [x.detach().to("xla").requires_grad_() for x in make_params(SHAPES)]
    zero = build(replicated, state_bits=8)
    zero.shard_state(LINE, "x")
    train(zero, 5)
    torch_xla.sync(wait=True)
    shards = xs.XLAShardedTensor(zero.state[replicated[0]]["second_moment_codes"]).local_shards
    assert [(x.data.shape, x.data.dtype) for x in shards] == [((2, 12), torch.uint8)] * 4
    assert_close_to(zero, snapshot(whole))


def factors_and_counts():
    """TransformersAdafactor's factors lack a dimension, and a count is not in a new state dict."""
    kind, path = xla_optim.TransformersAdafactor, FOLDER / "factors"
    SHAPES[2] = (8, 8)  # Its shape does not tell rows from columns.

    def check(optimizer):
        sizes = [(4, 6), (8, 6), (4, 8)]
        for param, expected in zip(params_of(optimizer), sizes, strict=False):
            for key, size in zip(("exp_avg_sq_row", "exp_avg_sq_col"), expected, strict=True):
                shards = xs.XLAShardedTensor(optimizer.state[param][key]).local_shards
                assert [x.data.shape for x in shards] == [(size,)] * 4, (key, shards)

    ours, resumed = kind(sharded_params()), kind(sharded_params())
    with xla_counts() as counts:
        held = train_sharded(ours, range(1)).state_dict()
        train_sharded(ours, range(1, 3))
    assert (counts.compiles, counts.host_reads) == (1, 0), counts
    check(ours)
    expected = snapshot(train(kind(make_params(SHAPES)), 3))
    assert_same(ours, expected)
    torch.testing.assert_close(held["state"], expected["state"], check_device=False)

    ours.step(found_inf=torch.ones(1).to("xla"))
    torch_xla.sync(wait=True)
    dcp.save(ours.state_dict(), checkpoint_id=path, planner=xc.SPMDSavePlanner())
    resumed.init_state()
    contents = resumed.state_dict()
    dcp.load(contents, checkpoint_id=path, planner=xc.SPMDLoadPlanner())
    resumed.load_state_dict(contents)
    check(resumed)
    torch.testing.assert_close(snapshot(resumed)["state"], expected["state"])
    assert resumed.skipped_steps.item() == 1


def host_memory():
    shapes = [(160, 128)] * 6 + [(91, 63), (63, 91)]  # The odd sizes get padding.
    specs = [("x", "y"), ("y", "x"), (None, "x"), ("y", None), (None, None), None]
    specs += [("x", "y"), (None, "x")]

    def build(dtype, specs=specs):
        params = [x.detach().requires_grad_() for x in make_params(shapes, "xla", dtype)]
        for param, spec in zip(params, specs, strict=True):
            if spec:
                xs.mark_sharding(param, GRID, spec)
        return xla_optim.AdamW(params)

    def with_sharded_state(dtype):
        optimizer = build(dtype, [None] * len(shapes))
        optimizer.shard_state(GRID, "y")
        return optimizer

    assert_state_is_not_built_up(build, shapes)
    assert_state_is_not_built_up(with_sharded_state, shapes)
    ours, reference = build(torch.float32), torch.optim.AdamW(make_params(shapes))
    train(ours, 1)
    with xla_counts() as counts:
        train(ours, 2, start=1)
    ours.load_state_dict(train(reference, 3).state_dict())
    with xla_counts() as later:
        train(ours, 2, start=3)
    assert (counts.compiles, counts.host_reads, later.compiles) == (0, 0, 0), (counts, later)
    for param in params_of(ours)[:4] + params_of(ours)[6:]:
        found = spec_of(param), spec_of(ours.state[param]["exp_avg"])
        assert "devices=" in found[0] == found[1], found
    assert_same(ours, train(reference, 2, start=3))


for check in {
    "training": [every_rule, features, fsdp_v2],
    "checkpoints": [checkpoints, factors_and_counts],
    "host_memory": [host_memory],
    "sharded_state": [clipping, sharded_state, eight_bits],
}[sys.argv[1]]:
    check()
print("passed")
