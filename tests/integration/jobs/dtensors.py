"""DTensors on two or four ranks, against the same optimizer on whole tensors."""

import contextlib
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import xla_optim
from xla_optim.compat import dtensors

from support import cases
from support.training import backends_of, give_grads, make_params, params_of

# Uneven, with empty shards on four ranks, and with more axes.
SHAPES = [(7, 6), (7, 6), (2, 5), (5,), (3, 4, 5)]
GUARDS = {"max_grad_norm": 0.5, "skip_nonfinite": True}
OPTIONS = [
    (torch.float32, GUARDS | {"grad_norm_type": float("inf"), "ema_decay": 0.5}),
    (torch.float32, {"state_bits": 8}),
    (torch.float32, {"state_bits": 8, "foreach": True}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"foreach": False}),
    (torch.bfloat16, {"rounding": "kahan", "fused": True}),
    (torch.float16, {"master_weights": True}),
]
CUTS = {"Adafactor": 2, "TransformersAdafactor": 2, "LAMB": 1}  # Rounds of sums within tensors.


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.count += "c10d" in op.namespace and "wait" not in op.name()
        return op(*args, **(kwargs or {}))


def whole(tree):
    return tree_map_only(DTensor, lambda x: x.full_tensor(), tree)


def spread(tensor, mesh, placements):
    if mesh is None:
        return tensor.detach().clone()
    fitting = [Replicate() if getattr(x, "dim", 0) >= tensor.ndim else x for x in placements]
    return distribute_tensor(tensor.detach().clone(), mesh, fitting, src_data_rank=None)


def pair(case, layouts, dtype=torch.float32, **options):
    """The optimizer on DTensors, which take the layouts in turn, and on whole tensors."""
    plain = make_params(SHAPES[:3] if case.multiplies else SHAPES, dtype=dtype)
    params = [spread(x, *layouts[i % len(layouts)]).requires_grad_() for i, x in enumerate(plain)]
    return case.ours(params, **options), case.ours(plain, **options)


def step_both(ours, plain, step, gradient=None):
    give_grads(params_of(plain), step)
    for param, source in zip(params_of(ours), params_of(plain), strict=True):
        layout = getattr(param, "device_mesh", None), getattr(param, "placements", ())
        param.grad = (gradient or spread)(source.grad, *layout)
    plain.step()
    with Collectives() as collectives:
        ours.step()
    return collectives.count


def assert_alike(ours, plain, **tolerance):
    for param, other in zip(params_of(ours), params_of(plain), strict=True):
        state, expected = ours.state[param], plain.state[other]
        assert (
            all(type(x) is type(param) for x in state.values() if x.ndim)
            or type(param) is not DTensor
        )
        torch.testing.assert_close(whole([param, state]), [other, expected], **tolerance)


def every_rule(layouts):
    for case in cases.ONE_EACH:
        for options in ({}, GUARDS):
            ours, plain = pair(case, layouts, **options)
            count = [step_both(ours, plain, step) for step in range(3)][-1]
            assert_alike(ours, plain, rtol=1e-4, atol=10 * case.tolerance["atol"])
            if case.multiplies:
                continue
            rounds = bool(options) + (case.name == "Prodigy")
            if case.elementwise:
                assert backends_of(ours) == backends_of(plain), (case, ours.backends())
            else:
                assert all(x.backend == "kernel" or "empty" in x.reason for x in ours.backends())
            if len(layouts) == 1 and len(layouts[0][1]) == 1:
                assert count == rounds + CUTS.get(case.name, 0), (case, options, count)
            elif case.elementwise:
                assert count == rounds * len({mesh for mesh, _ in layouts if mesh}), (case, count)


def every_option(layouts):
    """Equal noise makes these exact, wherever no sum is taken in another order."""
    for name in ("AdamW", "LAMB", "Adafactor"):
        for dtype, options in OPTIONS:
            if name == "Adafactor" and "state_bits" in options:
                continue
            ours, plain = pair(cases.Case(name, {"lr": 0.01}), layouts, dtype, **options)
            for step in range(2):
                step_both(ours, plain, step)
            assert_alike(ours, plain, rtol=1e-4, atol=1e-5)


def dealt_matrices(layouts):
    """Counts that divide and do not, fewer matrices than ranks, experts and blocks."""
    stacked = {"as_matrices": "stack"}
    for case, shapes in [
        (cases.Case("Muon", {}), [(16, 16), (32, 16)] * 12),
        (cases.Case("Muon", {"blocks": 3, "state_bits": 8}), [(18, 5)] * 5 + [(3, 7)]),
        (cases.Case("Muon", {"as_matrices": "flatten"}), [(6, 4, 3)] * 3),
        (cases.Case("Muon", stacked), [(4, 8, 6)] * 3 + [(3, 6, 8)]),
        (cases.Case("NorMuon", stacked), [(4, 8, 6), (2, 2, 6, 4)]),
    ]:
        for layout in layouts:
            plain = make_params(shapes)
            ours = case.ours([spread(x, *layout).requires_grad_() for x in plain])
            plain = case.ours(plain)
            count = [step_both(ours, plain, step) for step in range(3)][-1]
            weights = [whole(params_of(x)) for x in (ours, plain)]
            torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-4)
            assert len(shapes) != 24 or 0 < count <= 4, (layout, count)


def partial_gradients(mesh):
    def summands(grad, mesh, _):
        share = grad * (1 + mesh.size() - 1) if dist.get_rank() == 0 else -grad
        return DTensor.from_local(share, mesh, [Partial()])

    for case in (cases.Case("Adafactor", {}), cases.Case("AdamW", {})):
        for placement in (Replicate(), Shard(0)):
            ours, plain = pair(case, [(mesh, [placement])], max_grad_norm=0.5)
            count = [step_both(ours, plain, step, summands) for step in range(2)][-1]
            assert_alike(ours, plain, rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(ours.grad_norm, plain.grad_norm)
            assert count == 1 or placement == Shard(0), count
    norms = [xla_optim.clip_grad_norm_(params_of(x), 0.1) for x in (ours, plain)]
    grads = [[param.grad for param in params_of(x)] for x in (ours, plain)]
    torch.testing.assert_close(whole([norms[0], grads[0]]), [norms[1], grads[1]])


def clipping(layouts):
    for order in (2, float("inf")):
        ours, plain = pair(cases.Case("SGD", {}), layouts)
        step_both(ours, plain, 0)
        with Collectives() as collectives:
            norm = xla_optim.clip_grad_norm_(params_of(ours), 0.1, order)
        expected = torch.nn.utils.clip_grad_norm_(params_of(plain), 0.1, order)
        grads = [[param.grad for param in params_of(x)] for x in (ours, plain)]
        torch.testing.assert_close([norm.full_tensor(), whole(grads[0])], [expected, grads[1]])
        assert collectives.count == len({mesh for mesh, _ in layouts if mesh})


def a_scaler_and_a_bad_shard(mesh):
    ours, plain = pair(cases.Case("AdamW", {}), [(mesh, [Shard(0)])], skip_nonfinite=True)
    ours.grad_scale = plain.grad_scale = torch.tensor(4.0)
    step_both(ours, plain, 0)
    torch.testing.assert_close(whole(params_of(ours)[0].grad), params_of(plain)[0].grad)
    if dist.get_rank() == 1:
        params_of(ours)[0].grad.to_local()[0, 0] = torch.nan
    ours.step()
    assert ours.skipped_steps == 1
    assert_alike(ours, plain)


def checkpoints(mesh, folder):
    """To other placements, and from float moments to 8 bits."""
    for name, options in (("Adafactor", {}), ("AdamW", {"state_bits": 8})):
        first, plain = pair(cases.Case(name, {}), [(mesh, [Shard(0)])])
        step_both(first, plain, 0)
        dcp.save(first.state_dict(), checkpoint_id=folder / name)
        resumed, expected = pair(cases.Case(name, {}), [(mesh, [Shard(1)])], **options)
        resumed.init_state()
        dcp.load(contents := resumed.state_dict(), checkpoint_id=folder / name)
        resumed.load_state_dict(contents)
        expected.load_state_dict(plain.state_dict())
        step_both(resumed, expected, 1)
        assert_alike(resumed, expected, rtol=1e-4, atol=1e-5)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def losses(model, optimizer, evaluating):
    found, inputs = [], torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        optimizer.zero_grad()
        found.append(model(inputs).square().mean())
        found[-1].backward()
        optimizer.step()
        with torch.no_grad():
            found.append(model(inputs).sum())
            with evaluating(optimizer):
                found.append(model(inputs).sum())
    return found


@contextlib.contextmanager
def in_eval_mode(optimizer):
    optimizer.eval()
    yield
    optimizer.train()


def swaps_under_fsdp(mesh):
    def sharded():
        model, outer = new_model(), mesh
        if mesh.ndim == 2:  # FSDP2 then cuts the rows that tensor parallelism has cut already.
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            model, outer = parallel.parallelize_module(model, mesh["y"], plan), mesh["x"]
        fully_shard(model[0], mesh=outer)
        return fully_shard(model, mesh=outer)

    for case, evaluating in (
        (cases.Case("AdamW", {"ema_decay": 0.9, "state_bits": 8}), xla_optim.Optimizer.averaged),
        (cases.Case("AdamWScheduleFree", {}), in_eval_mode),
    ):
        optimizers = {x: case.ours(x.parameters(), lr=0.1) for x in (sharded(), new_model())}
        found, expected = (losses(*each, evaluating) for each in optimizers.items())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        assert len({frozenset(backends_of(x)) for x in optimizers.values()}) == 1


def offloaded_shards():
    """The meta device stands in for the one that a shard has been moved to."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layout = dtensors.Layout(mesh, (Shard(0),))
    param = layout.wrap(torch.empty(2, 3, device="meta"), (2 * mesh.size(), 3)).requires_grad_()
    optimizer = xla_optim.Adafactor([param])
    optimizer.init_state()
    shards = [dtensors.local(optimizer.state[param][key]) for key in ("row_var", "col_var")]
    assert [(x.shape, x.is_meta) for x in shards] == [((2, 1), True), ((1, 3), True)]


def main(rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks
    )
    line = init_device_mesh("cpu", (ranks,))
    rows, columns = [(line, [Shard(0)])], [(line, [Shard(1)]), (None, ()), (line, [Shard(0)])]
    checks = [
        *((every_rule, rows), (every_option, columns), (clipping, columns)),
        *((partial_gradients, line), (a_scaler_and_a_bad_shard, line), (swaps_under_fsdp, line)),
        *((checkpoints, line, folder), (offloaded_shards,)),
        (dealt_matrices, [*rows, columns[0], (line, [Replicate()])]),
    ]
    if ranks == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
        mixed = [(grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(0)]), (line, [Shard(0)])]
        mixed += [(grid, [Shard(0), Shard(0)]), (grid["y"], [Shard(1)])]
        checks = [(every_rule, mixed), (every_option, mixed), (clipping, mixed)]
        checks += [(swaps_under_fsdp, grid), (dealt_matrices, mixed)]
    for check, *arguments in checks:
        try:
            check(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(1)  # The other ranks would wait for this one.
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = int(sys.argv[1])
    torch.multiprocessing.spawn(main, args=(ranks, Path(sys.argv[2])), nprocs=ranks)
