"""Small training loops with given gradients, and comparisons of their results."""

import contextlib
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import torch

# For jobs whose time goes to compiling a whole model. It leaves XLA's own passes as they are.
QUICK_COMPILE = {"XLA_FLAGS": f"--xla_backend_optimization_level=0 {os.getenv('XLA_FLAGS', '')}"}


IN_GROUPS = ("weight_sum", "lr_max", "d")


def to_device(tensor, device):
    if str(device).startswith("xla"):
        from xla_optim.compat import xla_runtime

        # Unlike `to`, this never turns a 0-d tensor into a constant of the graph.
        return xla_runtime.upload(tensor, xla_runtime.default_device())
    return tensor.to(device, copy=True)


def make_params(shapes, device="cpu", dtype=torch.float32, *, via=None):
    """The same values on every call. `via` rounds them to a narrower dtype on the way."""
    return [torch.nn.Parameter(x) for x in random_tensors(shapes, -1, device, dtype, via)]


def random_tensors(shapes, seed, device, dtype, via=None):
    generator = torch.Generator().manual_seed(seed + 1000)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = [torch.randn(shape, generator=generator, dtype=wide) for shape in shapes]
    return [to_device(x.to(via or dtype).to(dtype), device) for x in values]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, step, *, via=None, missing=()):
    values = random_tensors([p.shape for p in params], step, "cpu", torch.float64)
    for index, (param, value) in enumerate(zip(params, values, strict=True)):
        value = torch.complex(value, value.sin()) if param.is_complex() else value
        value = value.to(via or param.dtype).to(param.dtype)
        param.grad = None if index in missing else to_device(value, param.device)


def sync():
    if "torch_xla" in sys.modules:
        sys.modules["torch_xla"].sync()


def train(optimizer, steps, *, start=0, via=None, missing=lambda step: (), after=None):
    params = params_of(optimizer)
    on_xla = any(param.is_xla for param in params)
    for step in range(start, start + steps):
        give_grads(params, step, via=via, missing=missing(step))
        optimizer.step()
        if after is not None:
            after()
        if on_xla:
            sync()
    return optimizer


def state_with_groups(state_dict):
    state = dict(state_dict["state"])
    for group in state_dict["param_groups"]:
        kept = IN_GROUPS if "k" in group else ()  # Adafactor has an option `d`.
        shared = {x: torch.tensor(group[x], dtype=torch.float64) for x in kept if x in group}
        state.update({key: state[key] | shared for key in group["params"] if state.get(key)})
    return state


def snapshot(optimizer):
    """Parameters and state on the CPU. Each parameter also shows the state of its group."""
    state = state_with_groups(optimizer.state_dict())
    return {
        "params": [param.detach().cpu().clone() for param in params_of(optimizer)],
        "state": {
            index: {key: x.detach().cpu().clone() for key, x in entry.items() if x is not None}
            for index, entry in state.items()
            if any(x is not None for x in entry.values())
        },
    }


def assert_same(ours, reference, *, rtol=1e-5, atol=1e-6, **how):
    actual, expected = (x if isinstance(x, dict) else snapshot(x) for x in (ours, reference))
    for index, entry in list(actual["state"].items()):
        if "rounding_step" in entry and "rounding_step" not in expected["state"].get(index, ()):
            del entry["rounding_step"]  # Other libraries need no count for the noise.
            if not entry:
                del actual["state"][index]
        if "momentum_buffer" in entry and "step" not in expected["state"].get(index, {"step": 0}):
            entry.pop("step", None)  # SGD's own count, under dampening.

    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, **how)


def assert_identical(ours, reference):
    assert_same(ours, reference, rtol=0, atol=0, equal_nan=True)


def backends_of(optimizer):
    return {choice.backend for choice in optimizer.backends()}


@contextlib.contextmanager
def xla_counts():
    """What torch_xla did inside the block."""
    import torch_xla.core.xla_model as xm
    from torch_xla.debug import metrics

    def count(name):
        return (metrics.metric_data(name) or [0])[0]

    counts = SimpleNamespace()
    xm.wait_device_ops()
    metrics.clear_all()
    yield counts
    xm.wait_device_ops()
    counts.compiles = count("CompileTime") + count("EagerOpCompileTime")
    counts.executions = count("ExecuteTime") + count("ExecuteReplicatedTime")
    counts.executions += count("EagerOpExecuteTime")
    counts.host_reads = count("TransferFromDeviceTime")
    counts.recorded_nodes = metrics.counter_value("CapturedNode") or 0
    counts.fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    counts.aliased = [
        int(x) for _, x in (metrics.metric_data("InputOutputAliasCount") or [0, 0, []])[2]
    ]


def torchrun_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_python(*arguments, env=None, cwd=None):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=600,
    )
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr[-6000:]}"
    return result.stdout
