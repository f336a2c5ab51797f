"""Ordinary Python gives the same results and has the same effects, whatever changes in it."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
from capture import programs
from capture.pieces import PIECES
from capture.runs import assert_same_outcome, both, reasons

import xla_optim
from xla_optim import config

pytestmark = pytest.mark.xla

# Earlier releases of torch leave parts of these pieces to Python.
BEYOND_OLD_DYNAMO = """
    a_list_that_is_edited a_list_that_changes_in_its_loop a_read_only_mapping a_subclass_of_dict
    a_user_dict sets lazy_builtins a_generator text exceptions a_late_attribute_of_a_class
    a_bound_method_as_an_attribute a_function_attribute context_managers
    an_attribute_that_is_deleted
    modules_and_their_hooks methods_of_containers a_dictionary_that_is_its_own_attributes
"""


@pytest.mark.parametrize("make", PIECES.values(), ids=PIECES)
def test_a_piece_through_each_of_its_changes(make):
    def program(wrap):
        piece = make()
        rounds = [[], *([change] for change in piece.changes), []][: programs.CALLS]
        return programs.train(wrap, [piece], [piece.use], rounds)

    is_beyond_dynamo = (
        config.torch_release() < (2, 9) and make.__name__ in BEYOND_OLD_DYNAMO.split()
    )
    actual, expected, nodes = both(program, may_warn=bool(make.reason) or is_beyond_dynamo)
    assert_same_outcome(actual, expected)
    if is_beyond_dynamo:
        assert nodes >= 2 * len(expected)
    elif make.reason:
        assert make.reason in reasons()
        assert nodes >= 4 * len(expected)
    else:
        assert nodes == 2 * len(expected)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(seed):
    programs.check(seed)


class Asked(collections.UserList):
    """A list that notes which of its entries were looked for."""

    def __init__(self, entries):
        super().__init__(entries)
        self.unused = set(entries)

    def __contains__(self, entry):
        self.unused -= {x for x in self.unused if x == entry}
        return entry in self.data


@pytest.mark.filterwarnings("ignore:xla_optim.capture")
def test_each_entry_of_the_allow_list_has_a_piece():
    from xla_optim.capturing import allowed, frames

    names = ["VALUES", "CHANGED_IN_PLACE", "ASSIGNED_TO", "BUILTINS", "C_CLASSES", "QUESTIONS"]
    names += ["TENSOR_ATTRIBUTES", "TENSOR_QUESTIONS", "TENSOR_METHODS", "CONTAINER_METHODS"]
    lists = {name: Asked(getattr(allowed, name)) for name in names}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(allowed, **lists))
        spying = allowed.allow_list(frames._ALLOWED.may_inline)
        patches.enter_context(mock.patch.object(frames, "_ALLOWED", spying))
        for make in PIECES.values():
            if not make.reason or make is PIECES["a_numpy_array"]:  # A break leaves an Unknown.
                piece = make()
                programs.train(xla_optim.capture, [], [piece.use], [[]])
        piece = PIECES["a_global_that_is_assigned"]()  # Only a frame's own module has NewGlobal.
        with torch.device("xla:0"):
            xla_optim.capture(piece.use)(torch.ones(2))
    unused = [entry for each in lists.values() for entry in each.unused]
    assert not unused, " ".join(map(str, unused))


def test_a_kind_that_is_not_listed_is_left_to_python():
    from xla_optim.capturing import frames

    def program(wrap):
        piece = PIECES["a_default_dictionary"]()
        return programs.train(wrap, [piece], [piece.use], [[], []])

    fewer = frames._ALLOWED._replace(values=set(frames._ALLOWED.values) - {"DefaultDict"})
    with mock.patch.object(frames, "_ALLOWED", fewer):
        actual, expected, nodes = both(program, may_warn=True)
    assert_same_outcome(actual, expected)
    assert nodes > 4 and [reason.name for reason in reasons()] == ["NOT_ALLOWED"]
