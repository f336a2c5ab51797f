"""Pretrains a small Llama under torch_xla's FSDPv2. Run it again to resume, on any mesh.

Without a TPU: PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python examples/pretrain_fsdpv2.py checkpoints
"""

import functools

import torch.distributed as dist
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from llama_job import batch_of, make_model, make_optimizer, parse_arguments
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.distributed_checkpoint import CheckpointManager
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import xla_optim

args = parse_arguments(__doc__)
xr.use_spmd()
count = xr.global_runtime_device_count()
mesh = xs.Mesh(list(range(count)), (args.replicas, count // args.replicas), ("data", "fsdp"))
BY_ROW = ("data", "fsdp")


def shard_output(output, mesh):
    xs.mark_sharding(getattr(output, "logits", output), mesh, (BY_ROW, None, None))


model = make_model(args.layers)
each_layer = functools.partial(
    transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])}
)
model = SpmdFullyShardedDataParallel(
    model, mesh=mesh, shard_output=shard_output, auto_wrap_policy=each_layer
)
model = xla_optim.capture(model)
optimizer, schedule = make_optimizer(model, args.steps)
optimizer.init_state()  # A checkpoint can only fill tensors that exist.


def contents():
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    return {name: part.state_dict() for name, part in parts.items()}


if xr.process_count() > 1:
    dist.init_process_group("gloo", init_method="xla://")
else:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
manager = CheckpointManager(
    args.folder, args.save_every, max_to_keep=2, chkpt_on_preemption=xr.device_type() == "TPU"
)
torch_xla.sync(wait=True)
done = max(manager.all_steps(), default=0)
if done:
    manager.restore(done, saved := contents())  # It fills the model's tensors in place.
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    print(f"resumed after step {done}")

for step in range(done + 1, args.steps + 1):
    tokens = batch_of(step).to(torch_xla.device())
    xs.mark_sharding(tokens, mesh, (BY_ROW, None))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    torch_xla.sync()
    if manager.should_save(step):
        manager.save(step, contents(), force=True)
    print(f"step {step}: loss {loss.item():.4f}", flush=True)  # A real job reads it less often.
