"""The programs of one training step of a deep network, with each kind of gradient checkpointing."""

import functools

import torch
import torch.utils.checkpoint
import updates
from torch import nn

import xla_optim

LAYERS, WIDTH, ROWS = 12, 128, 2048


class Network(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.first, self.checkpoint = nn.Linear(WIDTH, WIDTH), checkpoint
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
            )
            for _ in range(LAYERS)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + (block(x) if self.checkpoint is None else self.checkpoint(block, x))
        return x.square().mean()


def programs():
    """Yields a title and a program. The first has no checkpointing, and the second torch_xla's."""
    import torch_xla.utils.checkpoint

    xla_optim.swap_optimizers()
    yield "none", _program(Network(None))
    yield "torch_xla's", _program(Network(torch_xla.utils.checkpoint.checkpoint))
    for is_reentrant in (False, True):
        torchs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=is_reentrant)
        title = "torch's under run" + ", reentrant" * is_reentrant
        yield title, _program(Network(torchs))
    yield "torch's under run --capture", _program(xla_optim.capture(Network(torchs), strict=True))


def _program(model):
    import torch_xla

    optimizer = xla_optim.SGD(model.to("xla").parameters())
    torch_xla.sync(wait=True)
    model(torch.ones(ROWS, WIDTH).to("xla")).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync(wait=True)
    return updates.last_program()
