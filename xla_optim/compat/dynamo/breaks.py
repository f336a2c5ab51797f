"""Tells where and why Dynamo stopped, from its instructions and the types of its exceptions."""

import contextlib
import enum
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import exc, symbolic_convert, variables
from torch._subclasses import fake_tensor

from xla_optim.compat.dynamo.patching import around

_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Cause(enum.Enum):
    KEPT_OUT = enum.auto()  # By `may_inline`.
    NOT_ALLOWED = enum.auto()
    IMPURE_FUNCTION = enum.auto()
    IMPURE_BLOCK = enum.auto()
    READ = enum.auto()
    RAISE = enum.auto()  # The user's code raises, as far as Dynamo can tell.
    BEYOND_DYNAMO = enum.auto()


class Break(NamedTuple):
    """Where Dynamo stopped, with the innermost frame last."""

    cause: Cause
    detail: str
    stack: list[traceback.FrameSummary]
    codes: list[CodeType]  # The functions that it was in, and the one that it was about to enter.
    subject: object = None  # The function or the class that was refused.


class Refusal(exc.Unsupported):
    """Makes Dynamo leave the present call or statement to Python."""

    def __init__(
        self, detail: str, subject: object = None, cause: Cause = Cause.NOT_ALLOWED
    ) -> None:
        self.subject, self.cause = subject, cause
        self.is_heeded = False  # Set by the code of ours that catches it.
        super().__init__(detail)


class Log:
    """Dynamo recovers from some errors. The one that counts ends an instruction of the frame."""

    def __init__(self) -> None:
        self.decisive: Break | None = None
        self.latest: Break | None = None
        self._translator: Any = None
        self._branches_on_tensor = False
        self._refusals: list[Refusal] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with (
            around(exc.Unsupported, "__init__", self._on_error),
            around(symbolic_convert.InstructionTranslatorBase, "step", self._on_step),
        ):
            try:
                yield
            finally:
                self._translator, self._refusals = None, []

    def _on_step(self, step: Any, translator: Any) -> Any:
        self._translator, is_root = translator, translator is translator.output.root_tx
        self._branches_on_tensor = isinstance(tested_value(translator), variables.TensorVariable)
        if not is_root:
            return self._take(step, translator)
        self.latest, self._refusals = None, []
        try:
            return self._take(step, translator)
        except Exception:
            self.decisive = self.latest or self.decisive
            raise
        finally:
            if self._branches_on_tensor and self._translator is translator:
                stack = [translator.frame_summary()]
                self.decisive = Break(Cause.READ, "", stack, [translator.f_code])

    def _take(self, step: Any, translator: Any) -> Any:
        """Dynamo may swallow a refusal and try another way, when the first has half happened."""
        goes_on = step(translator)
        for refusal in self._refusals:
            if not refusal.is_heeded:
                raise refusal
        return goes_on

    def _on_error(self, initialize: Any, error: Any, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        handled = sys.exc_info()[1]
        if isinstance(error, Refusal):
            self._refusals.append(error)
        if self.latest and isinstance(handled, exc.Unsupported) and type(error) is not Refusal:
            return  # It only rewords the error that is being handled.
        subject = getattr(error, "subject", None)
        codes = [each.f_code for each in translators(self._translator)]
        codes += [subject] if isinstance(subject, CodeType) else []
        cause = self._cause(error, handled)
        self.latest = Break(cause, headline(error), stack_of_error(error), codes, subject)

    def _cause(self, error: Any, handled: BaseException | None) -> Cause:
        if isinstance(error, Refusal):
            return error.cause
        if self._branches_on_tensor or any(isinstance(x, _NEEDS_VALUES) for x in _chain(handled)):
            return Cause.READ
        name = self._translator and self._translator.current_instruction.opname
        if isinstance(handled, exc.ObservedException) or name in ("RAISE_VARARGS", "RERAISE"):
            return Cause.RAISE
        return Cause.BEYOND_DYNAMO


def of_failure(error: Exception) -> Break:
    """For an error that ends the whole compile."""
    is_users = isinstance(error, exc.TorchRuntimeError)
    detail = f"{type(error).__name__}: {headline(error)}"
    return Break(
        Cause.RAISE if is_users else Cause.BEYOND_DYNAMO, detail, stack_of_error(error), []
    )


def translators(any_of_them: Any) -> list[Any]:
    """One for each function that Dynamo is in, with the innermost last."""
    found: list[Any] = []
    translator = any_of_them and any_of_them.output.current_tx
    while translator:
        found.insert(0, translator)
        translator = getattr(translator, "parent", None)
    return found


def tested_value(translator: Any) -> Any:
    """The variable whose truth the next instruction branches on, if it does."""
    place = translator.instruction_pointer
    name = "" if place is None else translator.instructions[place].opname
    return translator.stack[-1] if "IF_TRUE" in name or "IF_FALSE" in name else None


def headline(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def stack_of_error(error: Exception) -> list[traceback.FrameSummary]:
    return list(getattr(error, "real_stack", None) or ())


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
