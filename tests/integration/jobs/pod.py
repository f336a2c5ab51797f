"""SPMD on what looks like one host of two. All four devices are really here."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla.experimental import distributed_checkpoint as xc

import xla_optim
from xla_optim.compat import spmd_uploads

from support.training import assert_same, make_params, params_of, snapshot, train

torch_xla.runtime.use_spmd()
MESH, BINDINGS = xs.Mesh([0, 2, 1, 3], (2, 2), ("x", "y")), torch_xla._XLAC
DEVICES = BINDINGS._xla_get_runtime_devices()
SHAPES = [(160, 128), (160, 128), (160, 128), (8, 12), (5, 3)]
SPECS = [None, ("x", "y"), (None, "x"), ("x", None), None]


@contextlib.contextmanager
def on_host(host):
    """An upload of shards is run for each host in turn, and each may give only its own."""
    upload, join = spmd_uploads._upload, BINDINGS._global_tensor_from_cpu_shards

    def listing(host):
        own = DEVICES[2 * host : 2 * host + 2]
        return mock.patch.object(BINDINGS, "_xla_get_runtime_devices", lambda: own)

    def upload_on_both(*arguments):
        shards = []

        def collect(own, *rest):
            assert len(own) == 2
            shards.extend(own)
            return join(shards, *rest) if len(shards) == 4 else None

        for each in range(2):
            with (
                listing(each),
                mock.patch.object(BINDINGS, "_global_tensor_from_cpu_shards", collect),
            ):
                result = upload(*arguments)
        return result

    with (
        listing(host),
        mock.patch.object(BINDINGS, "_xla_get_num_processes", lambda: 2),
        mock.patch.object(spmd_uploads, "_upload", upload_on_both),
    ):
        yield


def sharded(values):
    params = [x.detach().to("xla").requires_grad_() for x in values]
    for param, spec in zip(params, SPECS, strict=True):
        if spec:
            xs.mark_sharding(param, MESH, spec)
    return params


def with_sharded_state(params, **options):
    optimizer = xla_optim.AdamW(params, **options)
    optimizer.shard_state(MESH, "x")
    return optimizer


def resumed_from_files(first, second, path):
    torch_xla.sync(wait=True)
    dcp.save(first.state_dict(), checkpoint_id=path, planner=xc.SPMDSavePlanner())
    second.init_state()
    dcp.load(contents := second.state_dict(), checkpoint_id=path, planner=xc.SPMDLoadPlanner())
    second.load_state_dict(contents)
    return second


def check(build, reference, path):
    def anew(optimizer, **options):
        return build(sharded(snapshot(optimizer)["params"]), **options)

    ours, theirs = train(build(sharded(make_params(SHAPES))), 2), reference(make_params(SHAPES))
    assert_same(ours, train(theirs, 2))
    resumed = [resumed_from_files(ours, anew(ours), path), anew(ours), anew(ours)]
    resumed[1].load_state_dict(ours.state_dict())
    resumed[2].load_state_dict(theirs.state_dict())
    if reference is torch.optim.AdamW:
        codes = resumed_from_files(ours, anew(ours, state_bits=8), path / "floats")
        floats = resumed_from_files(codes, anew(ours), path / "codes")
        assert_same(floats, ours, rtol=0.4, atol=2e-3)
        for optimizer, key in ((codes, "first_moment_codes"), (floats, "exp_avg")):
            param = params_of(optimizer)[1]
            specs = map(BINDINGS._get_xla_sharding_spec, (param, optimizer.state[param][key]))
            assert len(set(specs)) == 1
    train(theirs, 1, start=2)
    for optimizer in resumed:
        assert_same(train(optimizer, 1, start=2), theirs)


for host, build, reference in [
    (0, xla_optim.AdamW, torch.optim.AdamW),
    (1, with_sharded_state, torch.optim.AdamW),
    (1, xla_optim.Adafactor, torch.optim.Adafactor),
]:
    with on_host(host):
        check(build, reference, Path(sys.argv[1], build.__name__))
print("passed")
