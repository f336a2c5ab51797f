"""Pretrains a small Llama under torch's FSDP2, on GPUs or CPUs. Run it again to resume.

torchrun --nproc-per-node 2 examples/pretrain_fsdp2.py checkpoints
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama_job import batch_of, make_model, make_optimizer, parse_arguments
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

args = parse_arguments(__doc__)
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
shape = args.replicas, ranks // args.replicas
mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "fsdp"))

model = make_model(args.layers)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer, schedule = make_optimizer(model, args.steps)
optimizer.init_state()  # A checkpoint can only fill tensors that exist.


def contents():
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    return {name: part.state_dict() for name, part in parts.items()}


# `.metadata` is written last, so a checkpoint that was cut short has none.
done = max((int(x.parent.name) for x in Path(args.folder).glob("*/.metadata")), default=0)
if done:
    dcp.load(saved := contents(), checkpoint_id=Path(args.folder, str(done)))
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    if rank == 0:
        print(f"resumed after step {done}")

for step in range(done + 1, args.steps + 1):
    tokens = batch_of(step).chunk(ranks)[rank].to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % args.save_every == 0:
        dcp.save(contents(), checkpoint_id=Path(args.folder, str(step)))
    dist.all_reduce(total := loss.detach())
    if rank == 0:
        print(f"step {step}: loss {total.item() / ranks:.4f}", flush=True)
dist.destroy_process_group()
