"""torch's gradient checkpointing, made to save memory on XLA.

XLA would merge a block's second forward pass with its first, and so keep every activation. It
cannot if the second takes its inputs through an optimization barrier. The block's gradient passes
the same barrier, so that the pass is not run early either.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._pytree import tree_leaves

from xla_optim.compat import autograd, xla_device_module, xla_graphs, xla_random, xla_runtime
from xla_optim.compat.tensors import is_plain, is_xla

torchs_checkpoint = torch.utils.checkpoint.checkpoint


class _Seeds(threading.local):
    seen: list[tuple[int, Tensor]] | None = None


_seeds = _Seeds()


def behind_barriers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    xla_device_module.install()
    block = _Block(function, keeps_seed=kwargs.get("preserve_rng_state", True))
    outputs = torchs_checkpoint(block, *args, **kwargs)
    for output in filter(_is_ordinary, tree_leaves(outputs)):
        if output.grad_fn is not None:
            output.register_hook(functools.partial(_note_gradient, block.gradients))
    return outputs


route = behind_barriers  # Capture puts itself in between.


@functools.wraps(torchs_checkpoint)
def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_traced = xla_graphs.is_started() and not torch.compiler.is_compiling()
    return (route if is_traced else torchs_checkpoint)(function, *args, **kwargs)


@contextlib.contextmanager
def noting_seeds() -> Iterator[list[tuple[int, Tensor]]]:
    """Lists where each second pass on this thread starts: the seed, and its tensor."""
    _seeds.seen = []
    try:
        yield _seeds.seen
    finally:
        _seeds.seen = None


def _note_gradient(gradients: list[Tensor], gradient: Tensor | None) -> None:
    if _is_ordinary(gradient):
        gradients.append(gradient)  # type: ignore[arg-type]
        autograd.after_this_pass(gradients.clear)


class _Block:
    def __init__(self, function: Callable[..., Any], *, keeps_seed: bool) -> None:
        self._function, self._has_run = function, False
        self.gradients: list[Tensor] = []
        # torch keeps the generator and the autocast only of the device that the arguments are on.
        self._device = xla_runtime.default_device()
        self._seed = xla_random.running_seed(self._device) if keeps_seed else None
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("xla", "cuda")
            if torch.is_autocast_enabled(kind)
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_run:
            self._has_run = True
            return self._function(*args, **kwargs)
        copies = {id(x): x.clone() for x in (*args, *kwargs.values()) if _is_ordinary(x)}
        tied = [gradient.detach().clone() for gradient in self.gradients]
        xla_runtime.put_behind_barrier([*copies.values(), *tied] if copies else [])
        with contextlib.ExitStack() as surroundings:
            for kind, dtype in self._autocasts:
                surroundings.enter_context(torch.autocast(kind, dtype))
            if self._seed is not None:
                surroundings.enter_context(xla_random.fork_rng(self._device))
                xla_random.move_to(self._device, self._seed)
                if _seeds.seen is not None:
                    _seeds.seen.append((self._seed, xla_random.seed_tensor(self._device)))
            return self._function(
                *(copies.get(id(x), x) for x in args),
                **{name: copies.get(id(x), x) for name, x in kwargs.items()},
            )


def _is_ordinary(value: Any) -> bool:
    return isinstance(value, Tensor) and is_xla(value) and is_plain(value)
