"""One contender's training loop, in its own process. It answers one JSON request per line."""

import contextlib
import ctypes
import importlib
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import xla_optim
from xla_optim.bench import models
from xla_optim.compat import xla_runtime


class Loop:
    def __init__(
        self,
        model: str,
        library: str,
        optimizer: str,
        options: dict[str, Any],
        wrapper: str | None = None,
    ) -> None:
        torch.manual_seed(0)
        self._device = xla_runtime.default_device()
        self._memory_before = _resident_bytes("VmRSS")
        build, batch = models.TRAINED.get(model, (None, None))
        self._batch: Callable[[], tuple[Tensor, ...]] = batch or tuple
        self._model = build().to(self._device) if build else None
        if self._model is not None:
            self._params: list[Tensor] = list(self._model.parameters())
        else:
            # Fixed gradients, so that the compiled program is the update and nothing else.
            self._params = [self._random(x).requires_grad_() for x in models.SHAPE_SETS[model]()]
            for param in self._params:
                param.grad = self._random(param.shape)
        self._step = self._make_step(library, optimizer, options)
        self._forward: Any = self._model
        if wrapper == "compile":
            self._forward = torch.compile(self._model, backend="openxla")
        self._captured = xla_optim.capture(self._whole_step) if wrapper == "capture" else None
        torch_xla.sync()
        metrics.clear_all()

    def run(self, steps: int) -> list[dict[str, float]]:
        return [self._one_step() for _ in range(steps)]

    def warm_up(self, steps: int) -> dict[str, Any]:
        self.run(steps)
        with contextlib.suppress(OSError, AttributeError):
            # Leaves what the compiler and the set-up have freed out of the peak.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        return {"hardware": xla_runtime.hardware()}

    def finish(self, weights_path: str) -> dict[str, Any]:
        self._backward(*self._inputs())
        self._step()
        inputs = xla_runtime.count_graph_inputs(self._params)
        self._zero_grad()
        torch_xla.sync(wait=True)
        compiles, compile_ns = _metric("CompileTime")
        result = {
            "compiles": compiles,
            "compile_s": compile_ns / 1e9,
            "host_reads": _metric("TransferFromDeviceTime")[0],
            "inputs_per_param": inputs / len(self._params),
            "peak_mb": self._peak_bytes() / 2**20,
        }
        torch.save([param.detach().cpu() for param in self._params], weights_path)
        return result

    def _one_step(self) -> dict[str, float]:
        executed, inputs = _metric("ExecuteTime")[1], self._inputs()
        start = time.perf_counter()
        if self._captured:  # It has no parts to time, and launches itself.
            self._loss, parts = self._captured(*inputs), {}
        else:
            self._backward(*inputs)
            traced = time.perf_counter()
            self._step()
            stepped = time.perf_counter()
            self._zero_grad()
            cleared = time.perf_counter()
            torch_xla.sync()
            parts = {"step_ms": stepped - traced, "sync_ms": time.perf_counter() - cleared}
            parts["step_and_sync_ms"] = sum(parts.values())
        parts["host_ms"] = time.perf_counter() - start
        xla_model.wait_device_ops()
        parts["whole_ms"] = time.perf_counter() - start
        run_ms = (_metric("ExecuteTime")[1] - executed) / 1e6
        return {name: seconds * 1e3 for name, seconds in parts.items()} | {"run_ms": run_ms}

    def _inputs(self) -> list[Tensor]:
        return [tensor.to(self._device) for tensor in self._batch()]

    def _backward(self, *inputs: Tensor) -> None:
        if self._model is not None:
            if self._optimizer is None:
                self._model.zero_grad()
            self._loss = self._forward(*inputs)
            self._loss.backward()

    def _zero_grad(self) -> None:
        """Without an optimizer the gradients stay, or the backward pass would not run."""
        if self._model is not None and self._optimizer is not None:
            self._optimizer.zero_grad()

    def _whole_step(self, *inputs: Tensor) -> Tensor:
        loss: Tensor = self._forward(*inputs)
        loss.backward()
        self._step()
        self._zero_grad()
        return loss.detach()

    def _random(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape).to(self._device)

    def _make_step(self, library: str, name: str, options: dict[str, Any]) -> Callable[[], object]:
        self._optimizer: torch.optim.Optimizer | None = None
        if library == "none":
            return lambda: None
        module = {"torch": "torch.optim", "syncfree": "torch_xla.amp.syncfree"}.get(
            library, library
        )
        kind = getattr(importlib.import_module(module), name)
        params = [param for param in self._params if name != "Muon" or param.ndim == 2]
        optimizer = self._optimizer = kind(params, **options)
        getattr(optimizer, "train", lambda: None)()
        if library != "syncfree":
            return lambda: optimizer.step()
        found_inf = torch.tensor(0.0).to(self._device)  # Without it syncfree runs torch's code.
        return lambda: optimizer.step(found_inf=found_inf)

    def _peak_bytes(self) -> int:
        if xla_runtime.hardware() == "CPU":
            return _resident_bytes("VmHWM") - self._memory_before
        memory = xla_model.get_memory_info(self._device)
        return int(memory.get("peak_bytes_used", memory["bytes_used"]))


def _metric(name: str) -> tuple[int, float]:
    count, total, _ = metrics.metric_data(name) or (0, 0.0, ())
    return count, total


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def main() -> None:
    importlib.import_module("torch._dynamo")  # Any optimizer would, inside the measured memory.
    with open(int(sys.argv[2]), "w", buffering=1) as replies:
        print(json.dumps("imported"), file=replies)
        loop = None
        for line in sys.stdin:
            loop = loop or Loop(**json.loads(sys.argv[1]))  # Only now is the device ours.
            method, argument = json.loads(line)
            print(json.dumps(getattr(loop, method)(argument)), file=replies)


if __name__ == "__main__":
    main()
