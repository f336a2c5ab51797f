"""Rules with matrix products under SPMD, on four CPU devices."""

import math

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

import xla_optim
from xla_optim import ops

from support import cases, partitioned
from support.training import give_grads, make_params, sync, xla_counts

partitioned.start_dumping()
xr.use_spmd()
LINE, GRID = xs.Mesh([0, 1, 2, 3], (4,), ("x",)), xs.Mesh([3, 1, 2, 0], (2, 2), ("x", "y"))
MUON = cases.Case("Muon", {})
LAYERS = [(64, 64)] * 16 + [(128, 64)] * 8 + [(64, 128)] * 4


class Whitened(xla_optim.Rule):
    """A user's rule, which knows nothing of meshes."""

    def init(self, param, hyper):
        return {}

    def update(self, param, grad, state, hyper):
        x = grad / ops.norm(grad)
        return param - hyper.lr * (x - ops.matmul(ops.matmul(x, x.mT), x)), {}


class Whitening(xla_optim.Optimizer):
    rule = Whitened()

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})


def trained(make, make_reference, shapes, mesh, spec):
    """The partitioned program of a steady step, once the weights and shardings are checked."""
    params, copies = make_params(shapes, "xla"), make_params(shapes)
    ours, reference = make(params), make_reference(copies)

    def step(index):
        give_grads(copies, index)
        for param, copy in zip(params, copies, strict=True):
            param.grad = copy.grad.to("xla")
            if spec:
                xs.mark_sharding(param.grad, mesh, spec)
        ours.step()
        reference.step()
        sync()

    for param in params if spec else ():
        xs.mark_sharding(param, mesh, spec)
    sync()
    shardings = list(map(torch_xla._XLAC._get_xla_sharding_spec, params))
    with xla_counts() as counts:
        for index in range(3):
            step(index)
    assert (counts.compiles, counts.executions) == (1, 3), counts
    program = partitioned.latest()
    assert not spec or list(map(torch_xla._XLAC._get_xla_sharding_spec, params)) == shardings
    torch.testing.assert_close([x.detach().cpu() for x in params], copies, rtol=1e-4, atol=1e-4)
    return program


def products_of_muon(shapes):
    return sum(5 * min(x) ** 2 * (2 * max(x) + min(x)) for x in shapes)


def a_share_of_the_work():
    share = sum(map(math.prod, LAYERS)) / 4
    for mesh, spec, most_moved in [
        (LINE, ("x", None), 2.5),
        (LINE, None, 4.5),
        (GRID, (("x", "y"), None), 2.5),
        (GRID, ("x", "y"), 4),  # One exchange along each axis.
        (GRID, (None, "y"), 4.5),
    ]:
        program = trained(MUON.ours, MUON.reference, LAYERS, mesh, spec)
        products = partitioned.multiplications(program) / (products_of_muon(LAYERS) / 4)
        count, moved = len(partitioned.collectives(program)), partitioned.elements_moved(program)
        print(f"{spec}: {products:.2f}x the products, {count} collectives, {moved / share:.2f}x")
        assert 1 <= products <= 1.1 and count <= 12 and moved <= most_moved * share


def awkward_stacks():
    stacked = {"as_matrices": "stack"}
    for case, shapes, mesh, spec in [
        (MUON, [(16, 8)] * 5 + [(8, 8)], LINE, ("x", None)),
        (MUON, [(16, 8)] * 3 + [(7, 5)] * 2, GRID, ("y", None)),
        (cases.Case("NorMuon", {"blocks": (2, 2)}), [(16, 8)] * 3, GRID, (("x", "y"), None)),
        (cases.Case("Muon", stacked), [(4, 8, 12)] * 2 + [(6, 8, 4)], GRID, ("x", "y", None)),
        (cases.Case("Muon", {"state_bits": 8}), [(16, 8)] * 4, LINE, (None, "x")),
    ]:
        trained(case.ours, case.ours, shapes, mesh, spec)


def whole_experts_stay_where_they_are():
    case = cases.Case("Muon", {"as_matrices": "stack"})
    program = trained(case.ours, case.ours, [(8, 8, 12)] * 3, LINE, ("x", None, None))
    assert not partitioned.collectives(program)


def a_rule_of_ones_own():
    program = trained(Whitening, Whitening, [(16, 16)] * 8, LINE, ("x", None))
    assert partitioned.multiplications(program) == 2 * 16**3 * 8 / 4
    assert len(partitioned.collectives(program)) == 3  # One value there, and two back.


a_share_of_the_work()
awkward_stacks()
whole_experts_stay_where_they_are()
a_rule_of_ones_own()
print("passed")
