"""The direction of imports, as docs/architecture.md draws it."""

import ast
import graphlib
import re
from pathlib import Path

import xla_optim

from support.training import run_python

PACKAGE = Path(xla_optim.__file__).parent
# A module imports only from its own layer and from those before it.
LAYERS = [
    "config source_files imports patches",
    "build_cache",
    "compat shim",
    "capturing libraries",
    "ir",
    "ops rule",
    "transforms",
    "options",
    "arguments",
    "backends",
    "state",
    "step",
    "optimizer",
    "optimizers",
    "conversion combination clipping",
    "muon_split swap",
    "__init__",
    "tools __main__",
]
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def modules():
    return [(path.relative_to(PACKAGE), path.read_text()) for path in PACKAGE.rglob("*.py")]


def import_graph():
    """What each module imports: at the top, in a function, or for the type checker alone."""
    sources = {path.with_suffix("").parts: text for path, text in modules()}

    def module_of(name):
        parts = tuple(name.split(".")[1:])
        if parts not in sources and (*parts, "__init__") not in sources:
            parts = parts[:-1]  # The name is a member of a module.
        return parts if parts in sources else (*parts, "__init__")

    return {
        module: {module_of(x) for x in imported_names(text) if x.split(".")[0] == "xla_optim"}
        for module, text in sources.items()
    }


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these checks"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (x.value for x in node.args if isinstance(x, ast.Constant))


def test_imports_run_one_way():
    edges = {(a[0], b[0]) for a, imported in import_graph().items() for b in imported}
    # The package exports `profile` and `watch` on first use, and Python itself runs sitecustomize.
    entry_points = {("__init__", "tools"), ("swap", "__init__")}
    assert {(a, b) for a, b in edges if RANKS[b] > RANKS[a]} == entry_points


def test_there_is_no_import_cycle():
    graph = import_graph()
    assert ("swap", "models") in graph[("swap", "activation")]  # An import inside a function.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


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
