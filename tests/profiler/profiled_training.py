"""A tiny training loop for the profiler's tests to plant faults in."""

import gc
import itertools
import linecache
import sys

import torch

from xla_optim.compat import xla_random, xla_writes

# torch_xla's compile cache lasts as long as the process: new shapes make a test compile afresh.
_unused_sizes = itertools.count(1009)


def sync():
    import torch_xla

    torch_xla.sync()


class Descent(torch.optim.Optimizer):
    """Gradient descent with no in-place op, which then calls `extra(param, step number)`."""

    def __init__(self, params, extra=None):
        super().__init__(params, {"lr": 0.125})
        self.extra, self.steps = extra, 0

    def step(self, closure=None):
        loss = closure() if closure else None
        self.steps += 1
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    param.copy_(param - param.grad * group["lr"])
                    if self.extra:
                        self.extra(param, self.steps)
        return loss


class Training:
    def __init__(self, optimizer=Descent, *, shape=(4,), tensors=1, device="xla", **options):
        if device == "xla":
            sync()
        self.generator = torch.Generator().manual_seed(0)
        self.shape, self.device = shape, device
        self.params = [self.sample().requires_grad_() for _ in range(tensors)]
        self.optimizer = optimizer(self.params, **options)
        self.steps = 0

    @classmethod
    def uncompiled(cls, *args, **options):
        return cls(*args, shape=(next(_unused_sizes),), **options)

    def sample(self):
        return torch.randn(self.shape, generator=self.generator).to(self.device)

    def backward(self, change_loss=None):
        self.steps += 1
        self.optimizer.zero_grad()
        loss = sum((param * param * self.sample()).sum() for param in self.params)
        changed = change_loss(loss, self.steps) if change_loss else None
        (loss if changed is None else changed).backward()

    def run(self, steps, change_loss=None):
        for _ in range(steps):
            self.backward(change_loss)
            self.optimizer.step()
            if self.device == "xla":
                sync()


def of_kind(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def source(finding):
    """The text of the line that a finding blames."""
    return linecache.getline(finding.file, finding.line).strip()


def hook_state():
    """Everything that the profiler changes while it runs."""
    from torch.optim import optimizer

    if "torch_xla" in sys.modules:  # The first profile installs these for good.
        xla_random.wrap_seed_bindings()
        xla_writes.refresh_views_for_saving()
    bindings = getattr(sys.modules.get("torch_xla"), "_XLAC", sys)
    return (
        dict(vars(torch.Tensor)),
        {name: value for name, value in vars(bindings).items() if name.startswith("_xla")},
        torch.autograd.backward,
        dict(optimizer._global_optimizer_pre_hooks),
        dict(optimizer._global_optimizer_post_hooks),
        torch.overrides._get_current_function_mode_stack(),
        sys.getprofile(),
        gc.isenabled(),
    )
