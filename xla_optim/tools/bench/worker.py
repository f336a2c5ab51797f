"""One contender's training loop, in its own process. The parent calls its methods over a pipe."""

import contextlib
import ctypes
import importlib
import pkgutil
import re
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import xla_optim
from xla_optim.compat import xla_runtime
from xla_optim.compat.xla_counters import samples
from xla_optim.tools.bench import models
from xla_optim.tools.bench.models import Batch
from xla_optim.tools.bench.modes import Mode

# The torch_xla metric that takes one sample for each event.
_EVENTS = {
    "compiles": "CompileTime",
    "host_reads": "TransferFromDeviceTime",
    "launches": "ExecuteTime",
}


class Loop:
    def __init__(self, model: str, mode: Mode) -> None:
        torch.manual_seed(0)
        self._device = xla_runtime.default_device()
        self._memory_before = _resident_bytes("VmRSS")
        self._workload = models.TRAINED.get(model)
        self._model = self._workload.build(self._device) if self._workload else None
        if self._model is not None:
            self._params: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad]
        else:
            # Fixed gradients, so that the compiled program is the update and nothing else.
            self._params = [self._random(x).requires_grad_() for x in models.SHAPE_SETS[model]()]
            for param in self._params:
                param.grad = self._random(param.shape)
        self._step = self._make_step(mode)
        self._forward: Any = self._model
        if mode.wrapper == "compile":
            self._forward = torch.compile(self._model, backend="openxla")
        elif mode.wrapper == "capture" and self._model is not None:
            xla_optim.capture(self._model)
        self._steps_taken = 0
        torch_xla.sync()
        metrics.clear_all()

    def run(self, steps: int) -> list[dict[str, float]]:
        return [self._one_step() for _ in range(steps)]

    def run_for_cpu_time(self, steps: int) -> list[float]:
        """This thread's CPU time for each step, in ms. It leaves out waiting for the device."""
        times = []
        # Autograd would otherwise trace the backward pass on a thread of its own.
        with torch.autograd.set_multithreading_enabled(False):
            for _ in range(steps):
                batch = self._next_batch()
                start = time.thread_time()
                self._train_on(batch)
                times.append((time.thread_time() - start) * 1e3)
                xla_model.wait_device_ops()
        return times

    def warm_up(self, steps: int) -> str:
        """Returns the kind of hardware."""
        self._first_step_s = self.run(steps)[0]["whole_ms"] / 1e3
        self._warm_up_steps, self._warm_up_events = steps, _count_events()
        with contextlib.suppress(OSError, AttributeError):
            # Leaves what the compiler and the set-up have freed out of the peak.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        return xla_runtime.hardware()

    def finish(self, weights_path: Path) -> dict[str, Any]:
        warm_steps = self._steps_taken - self._warm_up_steps
        per_warm_step = {
            f"{name}_per_step": (count - self._warm_up_events[name]) / warm_steps
            for name, count in _count_events().items()
        }
        self._backward(self._next_batch())
        self._step()
        inputs = xla_runtime.count_graph_inputs(self._params)
        self._zero_grad()
        torch_xla.sync(wait=True)
        compiles, compile_ns = samples("CompileTime")
        result = {
            "compiles": compiles,
            "compile_s": compile_ns / 1e9,
            "host_reads": samples("TransferFromDeviceTime")[0],
            "inputs_per_param": inputs / len(self._params),
            "peak_mb": self._peak_bytes() / 2**20,
            "first_step_s": self._first_step_s,
            **per_warm_step,
        }
        torch.save([param.detach().cpu() for param in self._params], weights_path)
        return result

    def _one_step(self) -> dict[str, float]:
        executed, batch = samples("ExecuteTime")[1], self._next_batch()
        start = time.perf_counter()
        parts = self._train_on(batch)
        parts["host_ms"] = time.perf_counter() - start
        xla_model.wait_device_ops()
        parts["whole_ms"] = time.perf_counter() - start
        run_ms = (samples("ExecuteTime")[1] - executed) / 1e6
        return {name: seconds * 1e3 for name, seconds in parts.items()} | {"run_ms": run_ms}

    def _train_on(self, batch: Batch) -> dict[str, float]:
        """One step of an ordinary loop. Returns the seconds that its parts took."""
        self._backward(batch)
        traced = time.perf_counter()
        self._step()
        stepped = time.perf_counter()
        self._zero_grad()
        cleared = time.perf_counter()
        torch_xla.sync()
        step, sync = stepped - traced, time.perf_counter() - cleared
        self._steps_taken += 1
        return {"step_ms": step, "sync_ms": sync, "step_and_sync_ms": step + sync}

    def _next_batch(self) -> Batch:
        batch = self._workload.batch() if self._workload else {}
        return {name: tensor.to(self._device) for name, tensor in batch.items()}

    def _backward(self, batch: Batch) -> None:
        if self._workload is not None:
            if self._optimizer is None:
                self._forward.zero_grad()
            self._loss = self._workload.loss_of(self._forward(**batch))
            self._loss.backward()

    def _zero_grad(self) -> None:
        """Without an optimizer the gradients stay, or the backward pass would not run."""
        if self._model is not None and self._optimizer is not None:
            self._optimizer.zero_grad()

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape).to(self._device)

    def _make_step(self, mode: Mode) -> Callable[[], object]:
        self._optimizer: torch.optim.Optimizer | None = None
        if not mode.optimizer:
            return lambda: None
        params = [p for p in self._params if p.ndim == 2 or not mode.optimizer.endswith("Muon")]
        optimizer = self._optimizer = pkgutil.resolve_name(mode.optimizer)(params, **mode.options)
        getattr(optimizer, "train", lambda: None)()
        if mode.key != "syncfree":
            return lambda: optimizer.step()
        found_inf = torch.tensor(0.0).to(self._device)  # Without it syncfree runs torch's code.
        return lambda: optimizer.step(found_inf=found_inf)

    def _peak_bytes(self) -> int:
        if xla_runtime.hardware() == "CPU":
            return _resident_bytes("VmHWM") - self._memory_before
        memory = xla_model.get_memory_info(self._device)
        return int(memory.get("peak_bytes_used", memory["bytes_used"]))


def _count_events() -> dict[str, int]:
    return {event: samples(name)[0] for event, name in _EVENTS.items()}


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def main() -> None:
    importlib.import_module("torch._dynamo")  # Or an optimizer would, and count it as its memory.
    parent = Connection(int(sys.argv[1]))
    model, mode = parent.recv()
    parent.send("imported")
    loop = None
    while True:  # Until the parent ends this process.
        method, argument = parent.recv()
        loop = loop or Loop(model, mode)  # An accelerator is free only from the first request on.
        parent.send(getattr(loop, method)(argument))


if __name__ == "__main__":
    main()
