"""Programs that work on torch.optim must work on ours, on every back end."""

import pytest

from support import places


@pytest.fixture(params=places.marked(places.ALL))
def where(request, monkeypatch):
    if request.param == "xla":
        pytest.importorskip("torch_xla")
        monkeypatch.delenv("XLA_OPTIM_BACKEND", raising=False)
    else:
        monkeypatch.setenv("XLA_OPTIM_BACKEND", request.param)
    return places.Place(request.param)
