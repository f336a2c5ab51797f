import pytest
from capture.runs import forget


@pytest.fixture(autouse=True)
def forget_compiled_frames():
    yield
    forget()
