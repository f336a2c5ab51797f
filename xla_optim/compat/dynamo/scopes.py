"""torch_xla's `xp.Trace`. Each op of the graph notes the scopes that it is in."""

from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._dynamo import variables as kinds
from torch._dynamo.variables import ctx_manager

from xla_optim.compat.dynamo.breaks import Refusal

_MARK = "xla_optim scopes"


@dataclass(eq=False)
class Entered:
    """One entry into a scope. torch_xla numbers the entries that have the same name."""

    name: str


def scopes_of(node: fx.Node) -> tuple[Entered, ...]:
    return node.meta.get(_MARK, ())  # type: ignore[no-any-return]


def add_op(add: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = add(tracer, *args, **kwargs)
    if proxy.node.op != "placeholder" and (entered := _open_in(tracer.output_graph)):
        proxy.node.meta[_MARK] = tuple(entered)
    return proxy


class Scope(ctx_manager.ContextWrappingVariable):
    @classmethod
    def make(cls, tx: Any, name: Any, **labels: Any) -> "Scope":
        """The labels are for the host's timeline, in which recorded code takes no time."""
        if not isinstance(name, kinds.ConstantVariable):
            raise Refusal("a scope whose name is not constant")
        return cls(target_values=[name.value])

    def enter(self, tx: Any) -> Any:
        _open_in(tx.output).append(Entered(self.target_values[0]))
        return kinds.ConstantVariable.create(None)

    def exit(self, tx: Any, *_: Any) -> Any:
        del _open_in(tx.output)[-1:]
        return kinds.ConstantVariable.create(None)

    def module_name(self) -> str:
        return "torch_xla.debug.profiler"

    def fn_name(self) -> str:
        return "Trace"


def _open_in(output: Any) -> list[Entered]:
    return vars(output).setdefault(_MARK, [])  # type: ignore[no-any-return]
