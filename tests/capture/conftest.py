import pytest
import torch


@pytest.fixture(autouse=True)
def forget_compiled_frames():
    """Tests share a model class, and Dynamo keeps its variants on the class's code."""
    yield
    torch.compiler.reset()
