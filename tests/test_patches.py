"""Lasting patches go through one registry, and are applied only when they are needed."""

import ast
from pathlib import Path

import xla_optim
from xla_optim.patches import Patch

from support.training import run_python

PACKAGE = Path(xla_optim.__file__).parent


def test_no_module_assigns_to_another_library():
    def root(node):
        return (
            root(getattr(node, "value", None) or node.func)
            if isinstance(node, ast.Attribute | ast.Call)
            else getattr(node, "id", "")
        )

    found = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if root(node) in ("torch", "torch_xla", "nn", "bindings", "Tensor")
    ]
    assert found == []


def test_the_load_planner_is_patched_only_once_it_is_imported():
    script = """
import torch, xla_optim
from xla_optim import patches
xla_optim.AdamW([torch.ones(2)]).state_dict()
print(len(patches.applied))
import torch.distributed.checkpoint
print(*(patch.name for patch in patches.applied))
"""
    assert run_python("-c", script).split() == ["0", "LOAD_PLANNERS"]


def test_the_manual_lists_every_patch():
    text = (PACKAGE.parent / "docs" / "environment.md").read_text()
    assert [patch.name for patch in Patch if f"| {' | '.join(patch.value)} |" not in text] == []
