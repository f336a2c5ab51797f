"""The direction of imports, as docs/architecture.md draws it."""

import ast
import re
from pathlib import Path

import xla_optim

from support.training import run_python

PACKAGE = Path(xla_optim.__file__).parent
# A module imports only from its own layer and from those before it.
LAYERS = [
    "config startup",
    "build_cache orphans",
    "compat shim",
    "ir",
    "ops rule",
    "transforms",
    "options",
    "backends",
    "state",
    "step",
    "optimizer",
    "optimizers",
    "conversion combination clipping run_options",
    "swap",
    "__init__",
    "capturing",
    "tools __main__",
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}
# Followed on first use, or by the type checker alone.
LAZY = {("__init__", "tools"), ("__init__", "capturing")}


def modules():
    return [(path.relative_to(PACKAGE), path.read_text()) for path in PACKAGE.rglob("*.py")]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                if package == "xla_optim":
                    yield rest[0] if rest and rest[0] in RANKS else "__init__"


def test_imports_run_one_way():
    edges = {
        (path.parts[0].removesuffix(".py"), x) for path, text in modules() for x in imported(text)
    }
    assert {(a, b) for a, b in edges if RANKS[b] > RANKS[a]} == LAZY


def test_shared_code_has_no_xla_checks():
    shared = ("ir", "transforms", "step", "state", "optimizer.py", "options.py")
    check = re.compile(r'is_xla|xla_runtime|"xla"|backends\.xla')
    assert [
        str(path) for path, text in modules() if path.parts[0] in shared and check.search(text)
    ] == []


def test_the_profiler_is_imported_on_first_use():
    script = """
import sys, xla_optim
print("xla_optim.tools.profiler" in sys.modules, xla_optim.watch.__name__)
"""
    assert run_python("-c", script).split() == ["False", "watch"]
