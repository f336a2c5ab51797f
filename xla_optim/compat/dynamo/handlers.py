"""Marks the ops whose errors the user's code would catch. Dynamo's graphs have no `except`."""

import contextlib
from typing import Any

from torch import fx
from torch._dynamo import output_graph

from xla_optim.compat.dynamo.breaks import translators
from xla_optim.compat.dynamo.containers import is_in_a_block
from xla_optim.compat.dynamo.patching import around
from xla_optim.source_files import Owner, owner_of

_MARK = "xla_optim is handled"


def marking() -> contextlib.AbstractContextManager[Any]:
    return around(output_graph.SubgraphTracer, "create_proxy", _add_op)


def is_handled(node: fx.Node) -> bool:
    return bool(node.meta.get(_MARK))


def may_be_caught(translator: Any) -> bool:
    return any(map(_may_catch, translators(translator)))


def _add_op(add: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = add(tracer, *args, **kwargs)
    proxy.node.meta[_MARK] = may_be_caught(tracer.output_graph.root_tx)
    return proxy


def _may_catch(translator: Any) -> bool:
    if not is_in_a_block(translator) or owner_of(translator.f_code.co_filename) is not Owner.USER:
        return False
    # Each `with` has one handler of its own. Any other belongs to a `try`.
    names = [instruction.opname for instruction in translator.instructions]
    handlers = names.count("PUSH_EXC_INFO") - names.count("WITH_EXCEPT_START")
    return handlers > 0 or "SETUP_FINALLY" in names
