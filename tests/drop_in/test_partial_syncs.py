"""Other code may compute and donate the parameters alone, while the state is still pending.

The decay is decoupled. State that depends on the old weights fails with torch.optim too.
"""

import gc
import io

import pytest
import torch

import xla_optim

from support.training import assert_same, give_grads, snapshot, sync

pytestmark = pytest.mark.xla


def build(kind, device):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to(device)
    return model, kind(model.parameters(), lr=0.1, weight_decay=0.1)


def contained(action):
    """A tensor whose buffer is gone fails every later sync, so no traceback may keep it alive."""
    try:
        return snapshot(action())
    except RuntimeError as error:
        message = str(error)
    torch.compiler.reset()
    gc.collect()
    pytest.fail(message)


def test_a_compiled_model_with_a_plain_step_and_no_sync():
    def trained(kind, device, wrap):
        model, optimizer = build(kind, device)
        forward = wrap(model)
        for _ in range(3):
            optimizer.zero_grad()
            forward(torch.randn(4, 3).to(device)).square().sum().backward()
            optimizer.step()
        sync()
        return optimizer

    torch.compiler.reset()
    ours = contained(lambda: trained(xla_optim.AdamW, "xla", torch.compile(backend="openxla")))
    assert_same(ours, trained(torch.optim.AdamW, "cpu", lambda model: model), rtol=1e-4)


def save_the_model(model):
    import torch_xla.core.xla_model as xm

    xm.save(model.state_dict(), io.BytesIO())


def save_one_weight(model):
    import torch_xla.core.xla_model as xm

    xm.save({"weight": model.weight}, io.BytesIO())


def read_one_weight(model):
    model.weight.detach().cpu()


@pytest.mark.parametrize("look", [save_the_model, save_one_weight, read_one_weight])
def test_looking_at_the_weights_between_step_and_sync(look):
    def trained(kind, device, look):
        model, optimizer = build(kind, device)
        for step in range(3):
            give_grads(list(model.parameters()), step)
            sync()
            optimizer.step()
            look(model)
            sync()
        return optimizer

    ours = contained(lambda: trained(xla_optim.AdamW, "xla", look))
    assert_same(ours, trained(torch.optim.AdamW, "cpu", id))
