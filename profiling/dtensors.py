"""Times `step()` on DTensors, as FSDP2 makes them, against the best of torch's forms.

Every step has new gradient objects. On the CPU the ranks talk through gloo, on loopback.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import xla_optim
from native import SETS

ROWS = {
    "AdamW": ("AdamW", {}),
    "AdamW with clipping": ("AdamW", {"max_grad_norm": 1.0}),
    "AdamW with 8-bit state": ("AdamW", {"state_bits": 8}),
    "NAdam": ("NAdam", {}),
    "Adafactor": ("Adafactor", {}),
    "Muon": ("Muon", {}),
}
MATRICES = [(256, 256), (1024, 256)] * 12  # For Muon.


class Contender:
    def __init__(self, kind, shapes, mesh, *, clips=False, **options):
        torch.manual_seed(0)
        self.params = [
            distribute_tensor(torch.randn(shape), mesh, [Shard(0)]).requires_grad_()
            for shape in shapes
        ]
        self.shards = [torch.randn_like(param.to_local()) for param in self.params]
        self.optimizer, self.clips = kind(self.params, **options), clips

    def timed_step(self, wait):
        for param, shard in zip(self.params, self.shards, strict=True):
            form = {"shape": param.shape, "stride": param.stride()}
            param.grad = DTensor.from_local(shard.clone(), param.device_mesh, [Shard(0)], **form)
        dist.barrier()
        wait()
        start = time.perf_counter()
        if self.clips:
            torch.nn.utils.clip_grad_norm_(self.params, 1.0, foreach=True)
        self.optimizer.step()
        wait()
        return (time.perf_counter() - start) * 1e3


def compare(name, options, shapes, mesh, rounds):
    theirs, clips = getattr(torch.optim, name), "max_grad_norm" in options
    forms = {"AdamW": ("foreach", "fused"), "NAdam": ("foreach",)}.get(name, ())
    field = {"ours": Contender(getattr(xla_optim, name), shapes, mesh, **options)}
    field["default"] = Contender(theirs, shapes, mesh, clips=clips)
    field |= {x: Contender(theirs, shapes, mesh, clips=clips, **{x: True}) for x in forms}
    wait = torch.cuda.synchronize if mesh.device_type == "cuda" else lambda: None
    try:
        field["default"].timed_step(wait)
    except RuntimeError:  # torch 2.11's Adafactor cannot step DTensors.
        return None
    times = [[each.timed_step(wait) for each in field.values()] for _ in range(rounds + 2)]
    return dict(zip(field, map(statistics.median, zip(*times[2:], strict=True)), strict=True))


def work(rank, args, store):
    torch.set_num_threads(1)
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(
        backend, init_method=f"file://{store}", rank=rank, world_size=args.ranks
    )
    mesh = init_device_mesh(args.device, (args.ranks,))
    say = print if rank == 0 else lambda *_, **__: None
    say("| optimizer | our ms | torch's best, in ms | torch's best / ours |\n|---|---|---|---|")
    for title in args.rows:
        shapes = MATRICES if title == "Muon" else SETS[args.set]
        times = compare(*ROWS[title], shapes, mesh, args.rounds)
        if times is None:
            say(f"| {title} | - | torch's raises | - |")
            continue
        ours, best = times.pop("ours"), min(times, key=times.get)
        say(
            f"| {title} | {ours:.2f} | {times[best]:.2f} ({best}) | {times[best] / ours:.2f}x |",
            flush=True,
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--set", choices=SETS, default="small")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"--ranks {args.ranks} needs as many GPUs, not {torch.cuda.device_count()}")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, args=(args, f"{folder}/store"), nprocs=args.ranks)
