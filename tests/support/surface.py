"""The public surface as plain data, and what would break a user of an earlier one."""

import argparse
import dataclasses
import inspect
import json
import runpy
import typing
import warnings
from unittest import mock

import torch

import xla_optim
from xla_optim import config, ops, options

from support.own_rule import Damped
from support.training import make_params, train

_POSITIONAL = ("positional_only", "positional_or_keyword")
_TORCH_INTERNALS = ("profile_hook_step",)


def describe(*, inherited=False):
    """`inherited` adds what the classes get from torch, which differs between its releases."""
    names = {
        "xla_optim": sorted(xla_optim.__all__),
        "ops": sorted(ops.__all__),
        "environment": sorted(config.VARIABLES),
        "XLA_OPTIM_BACKEND": sorted(config.BACKENDS),
        "rule values": _operations(typing.get_type_hints(ops.sqrt)["return"]),
        **_report_fields(),
    }
    callables = {name: getattr(xla_optim, name) for name in xla_optim.__all__ if name != "ops"}
    callables = {name: x for name, x in callables.items() if not typing.get_origin(x)}
    callables |= {f"ops.{name}": getattr(ops, name) for name in ops.__all__}
    for name, instance in _instances().items():
        names[name] = _members(instance, inherited)
        members = {f"{name}.{key}": getattr(instance, key) for key in names[name]}
        callables |= {key: x for key, x in members.items() if inspect.ismethod(x)}
    defaults = {f"option {name}": repr(x) for name, x in options.DEFAULTS.items()}
    _add_commands(names, defaults)
    (choice,) = xla_optim.AdamW(make_params([(2,)])).backends()
    return {
        "names": names,
        "signatures": {name: signature(x) for name, x in callables.items()},
        "tuples": {"backends()": list(choice._fields)},
        "defaults": defaults,
    }


def breaks(old, new):
    """One line for each thing in `old` that `new` has removed or changed."""
    keeps = {
        "names": lambda before, after: set(before) <= set(after),
        "signatures": _takes_the_same_calls,
        "tuples": lambda before, after: after[: len(before)] == before,
        "defaults": lambda before, after: before == after,
    }
    return [
        f"{section} of {name}: was {before}, is {new[section].get(name, 'gone')}"
        for section, entries in old.items()
        for name, before in entries.items()
        if name not in new[section] or not keeps[section](before, new[section][name])
    ]


def as_json(surface):
    """One entry to a line, so that two releases can be compared with diff."""

    def block(lines, indent):
        return "{\n" + ",\n".join(f"{indent}  {line}" for line in lines) + f"\n{indent}}}"

    def section(entries):
        return block(
            (f"{json.dumps(k)}: {json.dumps(x)}" for k, x in sorted(entries.items())), "  "
        )

    return block((f'"{name}": {section(entries)}' for name, entries in surface.items()), "") + "\n"


def optimizer_classes():
    found = {name: getattr(xla_optim, name) for name in xla_optim.__all__ if name != "Optimizer"}
    return {
        name: x
        for name, x in found.items()
        if isinstance(x, type) and issubclass(x, xla_optim.Optimizer)
    }


def _instances():
    """Users reach members through an instance, whether the class or the instance holds them."""
    kinds = {**optimizer_classes(), "Optimizer": Damped}
    instances = {name: kind(make_params([(2, 2)])) for name, kind in kinds.items()}
    handle = xla_optim.watch(torch.optim.SGD(make_params([(2,)])))
    handle.remove()
    return {**instances, "Rule": xla_optim.Rule(), "watch()": handle}


def _members(instance, inherited):
    own = (vars(x) for x in type(instance).__mro__ if not x.__module__.startswith("torch."))
    found = set(dir(instance)) if inherited else set().union(*own)
    if not inherited:
        found |= vars(instance).keys() - vars(torch.optim.SGD(make_params([(2,)]))).keys()
    return sorted(x for x in found if not x.startswith("_") and x not in _TORCH_INTERNALS)


def _operations(kind):
    def is_public(name):
        if name.startswith("__"):
            return inspect.isfunction(getattr(kind, name)) and name != "__init__"
        return not name.startswith("_") and name != "node"

    return sorted(filter(is_public, dir(kind)))


def signature(function):
    """A row of name, kind and default for each parameter. Callers cannot name `*a` or `**k`."""
    rows = []
    for x in inspect.signature(function).parameters.values():
        kind = x.kind.name.lower()
        default = [] if x.default is x.empty else [repr(x.default)]
        rows.append(["*" if kind.startswith("var_") else x.name, kind, *default])
    return rows


def _takes_the_same_calls(before, after):
    old, new = ([row for row in rows if row[1] in _POSITIONAL] for rows in (before, after))
    added = [row for row in after if row not in before]
    return (
        new[: len(old)] == old
        and all(row in after for row in before)
        and all(name == "*" or default for name, _, *default in added)
    )


def _report_fields():
    def fields(kind):
        found = [field.name for field in dataclasses.fields(kind)]
        found += [name for name in dir(kind) if isinstance(getattr(kind, name), property)]
        return sorted(name for name in found if not name.startswith("_"))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The block does not use XLA.
        with xla_optim.profile(warmup=0) as report:
            train(torch.optim.SGD(make_params([(2,)])), 3)
    hints = typing.get_type_hints(type(report))
    lists = ("steps", "ops", "findings", "advice")
    return {
        "report": fields(type(report)),
        "report.to_dict()": sorted(report.to_dict()),
        "report.median_ms": sorted(report.median_ms),
        **{f"report.{name}": fields(hints[name]) for name in ("warmup", "steady")},
        **{f"report.{name}[]": fields(typing.get_args(hints[name])[0]) for name in lists},
    }


def _add_commands(names, defaults):
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse_args:
        try:
            runpy.run_module("xla_optim", run_name="__main__")
        except SystemExit:
            parser = parse_args.call_args.args[0]
    (commands,) = (x.choices for x in parser._actions if x.nargs == argparse.PARSER)
    names["xla-optim"] = sorted(commands)
    for command, subparser in commands.items():
        flags = {flag: action for action in subparser._actions for flag in action.option_strings}
        names[f"xla-optim {command}"] = sorted(flags)
        for flag, action in flags.items():
            title = f"xla-optim {command} {flag}"
            defaults[title] = "a switch" if action.nargs == 0 else repr(action.default)
            if action.choices:
                names[title] = sorted(action.choices)
