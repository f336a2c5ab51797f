"""Checks of capture that need a process of their own. The argument names one."""

import pickle
import sys

import torch
import torch._dynamo
import torch_xla
from capture.runs import Job, Net, assert_as_uncaptured, both, reasons, run_checks
from torch import nn

import xla_optim
from xla_optim.capturing.obstacles import Reason
from xla_optim.compat import xla_graphs

from support.training import sync


def settings():
    """Every attribute of torch's public modules and their classes, and Dynamo's options."""
    found = {name: getattr(torch._dynamo.config, name) for name in torch._dynamo.config._config}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and "._" not in name:
            classes = [x for x in vars(module).values() if issubclass(type(x), type)]
            for holder in [module, *classes]:
                found |= {(holder, key): x for key, x in vars(holder).items()}
    tallies = ("next_id", "cache_hits", "cache_misses", "monitor")
    return {key: x for key, x in found.items() if key[-1] not in tallies}


def torch_is_left_as_it_was():
    Job(lambda x: x).run(1)
    before, size = settings(), len(pickle.dumps(Net().head.weight.__dict__))
    job = Job(xla_optim.capture).run(2)
    after = settings()
    assert job.traced.nodes == 2
    changed = [key for key, x in before.items() if after[key] is not x and after[key] != x]
    assert not changed, changed
    assert len(pickle.dumps(job.model.head.weight.__dict__)) == size
    assert torch.distributions.Distribution._validate_args


def narrowed_types():
    def program(wrap):
        model = wrap(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)).to("xla"))
        for _ in range(2):
            model(torch.tensor([1, 2]).to("xla")).sum().backward()
            sync()
        return [param.grad for param in model.parameters()]

    # Placeholders that have buffers are narrowed as other tensors are.
    is_recorded = not xla_graphs.has_free_placeholders()
    assert_as_uncaptured(program, nodes=4 * is_recorded, may_warn=not is_recorded)
    assert is_recorded or reasons() == {Reason.NARROWED_TYPES}


def a_collective_in_a_function():
    import torch_xla.core.xla_model as xm

    class Reduced(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return xm.all_reduce("sum", x)

        @staticmethod
        def backward(ctx, grad):
            return xm.all_reduce("sum", grad)

    class Reducing(Net):
        def forward(self, x):
            return self.head(Reduced.apply(self.layers[0](x)))

    def program(wrap):
        return Job(wrap, build=Reducing).run(3).outcome()

    assert_as_uncaptured(program, nodes=12, may_warn=True)
    assert Reason.IMPURE_FUNCTION in reasons()


def spmd_uploads_no_activation():
    from torch_xla.debug import metrics

    def program(wrap):
        model, x = wrap(nn.Sequential(*[nn.Tanh()] * 8)), torch.ones(256, 64).to("xla")
        sync()
        metrics.clear_all()
        model(x.requires_grad_()).sum().backward()
        sync()
        uploaded = (metrics.metric_data("OutboundData") or (0, 0))[1]
        return x.grad, uploaded

    torch_xla.runtime.use_spmd()
    (grad, uploaded), (expected, usual), nodes = both(program, may_warn=True)
    torch.testing.assert_close(grad, expected)
    assert uploaded < usual + 4096, (uploaded, usual)
    assert (
        nodes == 2 if xla_graphs.has_free_placeholders() else reasons() == {Reason.NO_PLACEHOLDERS}
    )


run_checks(globals()[sys.argv[1]])
