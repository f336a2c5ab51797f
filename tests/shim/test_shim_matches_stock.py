import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def report(run_python):
    return json.loads(run_python(Path(__file__).with_name("shim_differential.py")).stdout)


def test_no_difference_in_values_errors_versions_or_aliasing(report):
    assert report["differences"] == []
    assert report["error cases"] > 500
    assert report["aliased cases"] > 1500


def test_fast_path_ran_for_every_op(report):
    assert len(report["ops"]) > 70
    assert report["fast ops"] == report["overridden"] == report["ops"]
    assert report["fast cases"] > 1500
