"""Captures the models that a script's training calls, for `xla-optim run --capture`."""

import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from xla_optim.capturing import checkpointing, frames
from xla_optim.capturing.entry import CapturedCall, can_capture
from xla_optim.compat import autograd, modules, recomputation
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.tensors import is_xla
from xla_optim.swap.notices import notify

# A model that does not train is captured once so many steps in a row have called it.
_STEPS_IN_A_ROW = 3
# More shapes in one step than this are the growing sequences of generation.
_MOST_SHAPES = 4
_CONSTANTS = (bool, int, float, str, type(None))


class _Thread(threading.local):
    is_inside_a_module = False
    step = 0
    stepped: frozenset[int] = frozenset()  # The optimizers that have had their turn in this step.


_thread = _Thread()


@dataclass
class _Model:
    call: CapturedCall | None = None
    is_left_alone: bool = False
    has_trained: bool = False
    # These follow its calls that train nothing.
    last_step: int = -2
    steps_in_a_row: int = 0
    shapes: set[object] = field(default_factory=set)

    def recurs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Notes a call, and tells whether every step makes such calls.

        Generation passes a cache, or new shapes each time. Recording it would not pay.
        """
        leaves = tree_leaves((args, kwargs))
        if not all(isinstance(x, Tensor) or type(x) in _CONSTANTS for x in leaves):
            return False
        if self.last_step != _thread.step:
            goes_on = self.last_step == _thread.step - 1 and len(self.shapes) <= _MOST_SHAPES
            self.steps_in_a_row = self.steps_in_a_row + 1 if goes_on else 1
            self.last_step, self.shapes = _thread.step, set()
        if len(self.shapes) <= _MOST_SHAPES:
            self.shapes.add(tuple(x.shape for x in leaves if isinstance(x, Tensor)))
        return self.steps_in_a_row >= _STEPS_IN_A_ROW and len(self.shapes) <= _MOST_SHAPES


class _OutermostCalls:
    """Redirects the call of any module that no other module is calling."""

    def __init__(self) -> None:
        self._models: dict[int, _Model] = {}  # By id, since a module may define equality.

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if torch.compiler.is_compiling() or module is None or _thread.is_inside_a_module:
            return None
        return None if dynamo.is_running() else functools.partial(self._call, module)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = self._captured(module, args, kwargs)
        try:
            _thread.is_inside_a_module = True
            return (call or getattr(module, modules.UNCOMPILED_CALL))(*args, **kwargs)
        finally:
            _thread.is_inside_a_module = False

    def _captured(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CapturedCall | None:
        if autograd.current_pass() >= 0 and autograd.is_intercepted():
            return None  # A checkpointed block must be run again just as it was at first.
        if (model := self._models.get(id(module))) is None:
            model = self._models[id(module)] = _Model()
            weakref.finalize(module, self._models.pop, id(module), None)
        if model.is_left_alone:
            return None
        is_trained = torch.is_grad_enabled() and (model.has_trained or _has_trained_weights(module))
        model.has_trained |= is_trained
        if not (is_trained or model.recurs(args, kwargs)):
            return None
        if model.call is None and any(map(is_xla, module.parameters())):
            name = type(modules.without_compile_wrapper(module)).__name__
            model.is_left_alone = any(map(modules.is_compiled, module.modules()))
            if model.is_left_alone:
                notify(f"leaving {name} to the script, which compiles or captures it")
            else:
                notify(f"capturing {name}{'' if is_trained else ', which every step calls'}")
                model.call = CapturedCall(module, strict=False)
        return model.call


def _has_trained_weights(module: nn.Module) -> bool:
    return any(param.requires_grad and is_xla(param) for param in module.parameters())


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Where several optimizers take turns, a step ends with the first one's."""
    if torch.compiler.is_compiling():
        return
    if not _thread.stepped or id(optimizer) in _thread.stepped:
        _thread.step, _thread.stepped = _thread.step + 1, frozenset()
    _thread.stepped |= {id(optimizer)}


def _compiler_outside_modules() -> frames.Compiler | None:
    is_outside = not (_thread.is_inside_a_module or dynamo.is_running())
    return frames.compiler(strict=False) if is_outside and can_capture() else None


@functools.cache
def capture_those_of_training() -> None:
    dynamo.never_compile(_OutermostCalls.__get__)
    modules.redirect_all_calls(_OutermostCalls())
    register_optimizer_step_post_hook(_count_step)
    checkpointing.default_compiler = _compiler_outside_modules
    recomputation.route = checkpointing.route
