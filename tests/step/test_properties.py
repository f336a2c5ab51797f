"""Random shapes, groups and missing gradients."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import cases
from support.training import assert_same, make_params, train

STEPS = 4
shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)


@st.composite
def runs(draw):
    case = draw(st.sampled_from([case for case in cases.ALL if not case.multiplies]))
    pool = draw(st.lists(shapes, min_size=1, max_size=3))  # Few, so that equal shapes are packed.
    chosen = draw(st.lists(st.sampled_from(pool), min_size=1, max_size=12))
    places = st.integers(0, len(chosen) - 1)
    missing = draw(st.lists(st.sets(places), min_size=STEPS, max_size=STEPS))
    options = draw(
        st.sampled_from([{}, {"foreach": True}, {"capturable": True}, {"skip_nonfinite": True}])
    )
    if "foreach" in options and torch.is_tensor(case.options.get("lr")):
        options = options | {"capturable": True}  # As torch does, the constructor asks for that.
    return case, chosen, draw(places), missing, options


def check(run, device):
    case, chosen, split, missing, options = run

    def groups(params):
        return [{"params": params[split:]}, {"params": params[:split], "lr": 3e-3}]

    ours = case.ours(groups(make_params(chosen, device)), **options)
    reference = case.reference(groups(make_params(chosen)))
    if case.name == "Adagrad":
        ours.init_state()  # torch's has state from the start.
    for optimizer in (ours, reference):
        train(optimizer, STEPS, missing=missing.__getitem__)
    assert_same(ours, reference, rtol=1e-4, atol=1e-5)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.filterwarnings("ignore:None of the")
@seeded(150)
@given(runs())
def test_on_cpu(run):
    check(run, "cpu")


@pytest.mark.xla
@seeded(40)
@given(runs())
def test_on_xla(run):
    check(run, "xla")
