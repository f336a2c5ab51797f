"""Runs every case before the shim is loaded and again with it on, and prints a JSON report.

It needs a process of its own, because the shim stays registered. ``--exhaustive`` runs the full
products of shapes and dtypes. Further arguments pick ops by name.
"""

import json
import re
import sys
import warnings

import torch
import torch_xla
from shim_cases import build_call, entry_point, executed_cases, listed_ops, traced_cases
from torch_xla.debug import metrics

import xla_optim
from xla_optim import shim

XLAC = torch_xla._XLAC


def buffer_handovers():
    return metrics.counter_value("xla::_propagate_xla_data") or 0


def alias_id(tensor):
    """The id of the input whose buffer this tensor may take over. torch_xla 2.5 does not tell."""
    match = re.search(r"AliasID: (\d+)", XLAC._get_xla_tensor_debug_info(tensor))
    return match and int(match[1])


def trace(op, case):
    """Makes one call. Returns all that a user could observe short of values, and the tensors."""
    args, kwargs, touched = build_call(op, case)
    on_xla = [tensor for tensor in touched if tensor.is_xla]
    inputs = [XLAC._xla_get_tensor_id(tensor) for tensor in on_xla]
    handovers = buffer_handovers()
    seen = {}
    try:
        seen["returns target"] = entry_point(op, case)(*args, **kwargs) is args[0]
    except Exception as error:
        seen["error"] = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    seen["versions"] = [tensor._version for tensor in touched]
    seen["layout"] = [(tuple(t.shape), t.stride(), str(t.dtype)) for t in touched]
    seen["graph"] = XLAC._get_xla_tensors_text(on_xla)
    # Equal graphs on equal inputs give equal values, at no cost in compiles.
    graph_inputs = XLAC._get_tensors_xla_device_data_node(on_xla)[1]
    seen["scalars"] = [repr(value.cpu().item()) for value in graph_inputs if value.dim() == 0]
    seen["handovers"] = buffer_handovers() - handovers
    seen["aliases"] = [inputs.index(i) if i in inputs else None for i in map(alias_id, on_xla)]
    return seen, touched


def observe(ops, exhaustive):
    """Maps each op and case to what was seen, and to whether the call took the fast path."""
    observations, took_fast_path, pending = {}, set(), {}
    for op in ops:
        executed = executed_cases(op)
        for case in dict.fromkeys(executed + traced_cases(op, exhaustive)):
            key = op.name(), case
            calls = shim.fast_path_calls()
            observations[key], touched = trace(op, case)
            if shim.fast_path_calls() > calls and case.operand != "stale view":
                took_fast_path.add(key)
            if case in executed:
                pending[key] = touched
    torch_xla.sync()
    for key, touched in pending.items():
        observations[key]["values"] = [str(tensor.cpu().tolist()) for tensor in touched]
    return observations, took_fast_path


def main(arguments):
    warnings.simplefilter("ignore")
    names = [argument for argument in arguments if argument != "--exhaustive"]
    ops = [op for op in listed_ops() if not names or op.__name__.split(".")[0] in names]
    exhaustive = "--exhaustive" in arguments

    def overridden():
        return [op.name() for op in ops if "xla_optim shim" in torch._C._dispatch_dump(op.name())]

    assert not overridden(), "the reference must be torch's own kernels"
    stock, _ = observe(ops, exhaustive)
    with xla_optim.skip_meta_reference():
        shimmed, took_fast_path = observe(ops, exhaustive)

    report = {
        "ops": [op.name() for op in ops],
        "overridden": overridden(),
        "fast ops": [
            op.name()
            for op in ops
            if all((op.name(), case) in took_fast_path for case in executed_cases(op))
        ],
        "cases": len(stock),
        "fast cases": len(took_fast_path),
        "error cases": sum("error" in seen for seen in stock.values()),
        "aliased cases": sum(seen["handovers"] > 0 for seen in stock.values()),
        "differences": [
            f"{key}: {aspect}: {stock[key].get(aspect)} != {shimmed[key].get(aspect)}"
            for key in stock
            for aspect in sorted(stock[key].keys() | shimmed[key].keys())
            if stock[key].get(aspect) != shimmed[key].get(aspect)
        ],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])
