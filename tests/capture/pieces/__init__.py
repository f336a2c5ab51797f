"""Pieces of ordinary Python for a forward pass, each with ways to change it between calls."""

from capture.pieces import autograd_functions, containers, left_to_python, objects, tensors
from capture.pieces.registry import PIECES, Piece

__all__ = [
    "PIECES",
    "Piece",
    "autograd_functions",
    "containers",
    "left_to_python",
    "objects",
    "tensors",
]
