"""DDP and FSDP2 on two ranks, against one process that sees both ranks' data."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xla_optim

from support import cases


def new_model(case, dtype=torch.float32):
    torch.manual_seed(0)
    bias = not case.multiplies
    layers = [torch.nn.Linear(4, 7, bias), torch.nn.Tanh(), torch.nn.Linear(7, 2, bias)]
    return torch.nn.Sequential(*layers).to(dtype)


def run(model, optimizer, rows, steps=range(3), before_step=lambda: None):
    for step in steps:
        inputs = torch.randn(4, 4, generator=torch.Generator().manual_seed(step))[rows]
        optimizer.zero_grad()
        model(inputs.to(next(model.parameters()).dtype)).square().mean().backward()
        before_step()
        optimizer.step()
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def main(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh, own = init_device_mesh("cpu", (2,)), slice(2 * rank, 2 * rank + 2)
    wrappers = [torch.nn.parallel.DistributedDataParallel, lambda m: fully_shard(m, mesh=mesh)]
    for case in cases.ONE_EACH:
        whole = new_model(case)

        def clip(model=whole):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        expected = run(whole, case.reference(whole.parameters()), slice(4), before_step=clip)
        for wrap in wrappers:
            model = wrap(new_model(case))
            optimizer = case.ours(model.parameters(), max_grad_norm=0.1, skip_nonfinite=True)
            run(model, optimizer, own, range(2))
            resumed = case.ours(model.parameters(), max_grad_norm=0.1, skip_nonfinite=True)
            resumed.init_state()
            set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, optimizer))
            actual = run(model, resumed, own, range(2, 3))
            tolerance = {"rtol": 1e-4, "atol": 10 * case.tolerance["atol"]}
            torch.testing.assert_close(
                actual, expected, **tolerance, msg=lambda m, c=case: f"{c}: {m}"
            )

    for mode in (
        {"rounding": "stochastic"},
        {"rounding": "kahan"},
        {"master_weights": True},
        {"fused": True},
    ):
        results = []
        for wrap in wrappers:
            model = wrap(new_model(cases.ONE_EACH[0], torch.bfloat16))
            results.append(run(model, xla_optim.AdamW(model.parameters(), **mode), slice(4)))
        torch.testing.assert_close(*results, rtol=2**-7, atol=1e-5)

    # A full checkpoint of float moments goes into 8-bit state.
    results, full = [], StateDictOptions(full_state_dict=True)
    for options in (None, full):
        model = fully_shard(new_model(cases.ONE_EACH[0]), mesh=mesh)
        floats = xla_optim.AdamW(model.parameters())
        run(model, floats, own)
        codes = xla_optim.AdamW(model.parameters(), state_bits=8)
        codes.init_state()
        saved = get_optimizer_state_dict(model, floats, options=options)
        set_optimizer_state_dict(model, codes, saved, options=options)
        results.append(run(model, codes, own, range(3, 5)))
        gathered = get_optimizer_state_dict(model, codes, options=full)["state"]
        results[-1] = results[-1], [x["second_moment_codes"].float() for x in gathered.values()]
    torch.testing.assert_close(*results)
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(main, args=(sys.argv[1],), nprocs=2)
