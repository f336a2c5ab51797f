"""Runs a graph so that its ops get their scopes and source lines, for the device profiler."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from xla_optim.capturing import obstacles
from xla_optim.compat import xla_marks
from xla_optim.compat.dynamo.scopes import Entered, scopes_of
from xla_optim.source_files import caller_at


def runner_of(graph: fx.GraphModule) -> Callable[..., Sequence[Any]]:
    if not any(map(scopes_of, graph.graph.nodes)):
        return graph.forward
    return lambda *inputs: Labelling(graph).run(*inputs, enable_io_processing=False)


class Labelling(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._open: list[tuple[Entered, object]] = []
        self._notes_lines = xla_marks.notes_source_lines()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        finally:
            self._enter(())

    def run_node(self, n: fx.Node) -> Any:
        self._enter(scopes_of(n))
        if not (
            self._notes_lines and n.op.startswith("call_") and (stack := obstacles.stack_of(n))
        ):
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if isinstance(target := n.target, str):
            target, args = getattr(args[0], target), args[1:]
        return caller_at(*stack[-1], n.name, {})(target, args, kwargs)

    def _enter(self, wanted: Sequence[Entered]) -> None:
        while [scope for scope, _ in self._open] != list(wanted[: len(self._open)]):
            self._open.pop()
        self._open += [(scope, xla_marks.scope(scope.name)) for scope in wanted[len(self._open) :]]
