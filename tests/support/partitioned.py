"""Reads programs as XLA's SPMD partitioner leaves them."""

import math
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_dumps = tempfile.TemporaryDirectory()
_COLLECTIVE = r"= (.+?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("


class Layout(NamedTuple):
    shardings: Counter  # Of the program's inputs, each with its shape.
    collectives: Counter  # Each with its results' shapes.
    barriers: int


def start_dumping():
    """Call it before XLA starts."""
    flags = f"--xla_dump_to={_dumps.name} --xla_dump_hlo_pass_re=spmd-partitioning"
    os.environ["XLA_FLAGS"] = f"{flags} {os.getenv('XLA_FLAGS', '')}"


def latest():
    """The last program that was compiled and has a matrix product."""
    paths = sorted(Path(_dumps.name).glob("*after_spmd-partitioning*"), reverse=True)
    return next(text for text in map(Path.read_text, paths) if " dot(" in text)


def shapes_in(text):
    return [tuple(map(int, x.split(","))) if x else () for x in re.findall(r"\w\[([\d,]*)\]", text)]


def collectives(program):
    return [(op, tuple(shapes_in(results))) for results, op in re.findall(_COLLECTIVE, program)]


def elements_moved(program):
    return sum(math.prod(shape) for _, shapes in collectives(program) for shape in shapes)


def multiplications(program):
    """One device's, in all matrix products."""
    shapes = {
        name: shapes_in(form)[0] for name, form in re.findall(r"(%\S+) = (\w+\[.*?\])", program)
    }
    products = re.findall(
        r"(%\S+) = \S+ dot\(.*?(%[^,]+),.*lhs_contracting_dims=\{(\d+)\}", program
    )
    return sum(
        math.prod(shapes[result]) * shapes[left][int(axis)] for result, left, axis in products
    )


def layout_of(program):
    inputs = re.findall(r"= (\S+) parameter\(\d+\), sharding=(\{devices.*?\})", program)
    return Layout(Counter(inputs), Counter(collectives(program)), program.count(" opt-barrier("))
