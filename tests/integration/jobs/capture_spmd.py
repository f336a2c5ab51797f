"""Capture under SPMD and FSDPv2, on four CPU devices."""

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from capture.runs import Job, Net, compare, run_checks
from torch import nn
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from support.training import xla_counts

xr.use_spmd()
MESH = xs.Mesh([0, 1, 2, 3], (4, 1), ("fsdp", "model"))


class Sharded(Job):
    def batch(self):
        self.rows = 8
        xs.mark_sharding(inputs := super().batch(), MESH, ("fsdp", None))
        return inputs


def train(job, shardings):
    job.run(4)
    with xla_counts() as counts:
        job.run(2)
    assert (counts.compiles, counts.executions) == (0, 2), counts
    shardings.append([torch_xla._XLAC._get_xla_sharding_spec(x) for x in job.model.parameters()])


def check(prepare, part, **options):
    shardings = []
    compare(lambda job: (prepare(job), train(job, shardings)), part, kind=Sharded, **options)
    assert shardings[1] == shardings[0] and "devices=" in shardings[1][0], shardings


def shard_a_weight(job):
    xs.mark_sharding(job.model.layers[0].weight, MESH, ("fsdp", None))


def a_sharded_model():
    check(shard_a_weight, "model")


def a_step_with_sharded_state():
    check(lambda job: (shard_a_weight(job), job.optimizer.shard_state(MESH, "fsdp")), "step")


def sharding_inside_the_model():
    class Marking(Net):
        def forward(self, x):
            x = self.layers[0](x).tanh()
            xs.mark_sharding(x, MESH, (None, "fsdp"))
            return self.head(self.dropout(self.layers[1](x)))

    def keeps_the_annotation(job):
        shard_a_weight(job)
        for _ in range(2):
            hlo = torch_xla._XLAC._get_xla_tensors_hlo([job.model(job.batch())])
        assert "devices=[1,4]" in hlo

    check(keeps_the_annotation, "model", nodes=4, build=Marking)


def fsdp_v2():
    def outside():
        return SpmdFullyShardedDataParallel(Net().to("xla"), mesh=MESH)

    def around_each_layer():
        layers = [SpmdFullyShardedDataParallel(nn.Linear(4, 4).to("xla"), mesh=MESH) for _ in "ab"]
        return nn.Sequential(layers[0], nn.Tanh(), layers[1])

    for build, nodes in ((outside, 2), (around_each_layer, 4)):
        check(lambda job: None, "model", nodes=nodes, build=build)


run_checks(a_sharded_model, a_step_with_sharded_state, sharding_inside_the_model, fsdp_v2)
