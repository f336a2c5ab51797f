"""`xm.optimizer_step`, ZeRO-1 and FSDP under `torch_xla.launch`, against torch.optim."""

import io
import itertools

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

import xla_optim

from support.training import sync, xla_counts

WIDTHS = itertools.count(8, 2)


def new_model(width=6):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 2)]
    return torch.nn.Sequential(*layers).to(torch_xla.device())


def plain(kind, model, **options):
    optimizer = kind(model.parameters(), lr=0.01, **options)
    return model, optimizer, lambda: xm.optimizer_step(optimizer, pin_layout=False)


def zero(kind, model, **options):
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), kind, lr=0.01, pin_layout=False, **options
    )
    return model, optimizer, optimizer.step


def fsdp(kind, model, **options):
    model = XlaFullyShardedDataParallel(model, pin_layout_in_collective_ops=False)
    optimizer = kind(model.parameters(), lr=0.01, **options)
    return model, optimizer, optimizer.step


def run(job, steps):
    model, optimizer, step = job
    with xla_counts() as counts:
        for number in steps:
            optimizer.zero_grad(set_to_none=True)
            inputs = torch.linspace(-1, number, 12).view(3, 4).to(torch_xla.device())
            model(inputs).square().mean().backward()
            step()
            sync()
    return [param.detach().cpu() for param in model.parameters()], counts


def main(_):
    for wrap in (plain, zero, fsdp):
        width = next(WIDTHS)
        ours, our_counts = run(wrap(xla_optim.AdamW, new_model(width)), range(5))
        theirs, their_counts = run(wrap(torch.optim.AdamW, new_model(width)), range(5))
        torch.testing.assert_close(ours, theirs)
        assert our_counts.compiles <= their_counts.compiles, (wrap, our_counts, their_counts)
        assert our_counts.host_reads <= their_counts.host_reads, (wrap, our_counts)

    first = zero(xla_optim.NAdam, new_model(), save_master_weights=True)
    second = zero(xla_optim.NAdam, new_model(), save_master_weights=True)
    run(first, range(2))
    file = io.BytesIO()
    xm.save(first[1].state_dict(), file)
    second[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(run(second, range(2, 4))[0], run(first, range(2, 4))[0])

    run(plain(xla_optim.LAMB, new_model(), max_grad_norm=1.0), range(1))
    for wrap in (zero, fsdp):
        for options in ({"max_grad_norm": 1.0}, {"skip_nonfinite": True}):
            with pytest.raises(ValueError, match="only a shard of the gradients"):
                run(wrap(xla_optim.AdamW, new_model(), **options), range(1))
            sync()
        with pytest.raises(ValueError, match=r"SPMD.*per_shard=True"):
            run(wrap(xla_optim.LAMB, new_model()), range(1))
        sync()
        run(wrap(xla_optim.LAMB, new_model(), per_shard=True), range(1))
    print("passed")


if __name__ == "__main__":
    # On CPU, collectives between replica threads time out unless their compiles happen to align.
    torch_xla.launch(main, debug_single_process=True)
