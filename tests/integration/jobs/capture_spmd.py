"""Capture under SPMD and FSDPv2, on four CPU devices."""

import functools
import types

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from capture.runs import Job, Net, assert_same_outcome, both, compare, run_checks, sgd
from torch import nn
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from support import partitioned
from support.training import xla_counts

partitioned.start_dumping()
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

    check(keeps_the_annotation, "model", build=Marking)


def fsdp_v2():
    def outside():
        return SpmdFullyShardedDataParallel(Net().to("xla"), mesh=MESH)

    def around_each_layer():
        layers = [SpmdFullyShardedDataParallel(nn.Linear(4, 4).to("xla"), mesh=MESH) for _ in "ab"]
        return nn.Sequential(layers[0], nn.Tanh(), layers[1])

    for build in (outside, around_each_layer):
        check(lambda job: None, "model", build=build)


def marking_an_input():
    """Such a mark moves data, and so runs on every call."""

    class Marking(Net):
        def forward(self, x):
            x = xs.mark_sharding(x, MESH, ("fsdp", None)).global_tensor
            return super().forward(x)

    def with_unmarked_batches(job):
        shard_a_weight(job)
        job.rows, job.batch = 8, lambda: Job.batch(job)
        job.model(batch := job.batch())
        assert "devices=[4,1]" in torch_xla._XLAC._get_xla_sharding_spec(batch)

    check(with_unmarked_batches, "model", build=Marking)


def llama_as_the_trainer_wraps_it():
    import transformers
    from transformers.integrations.tpu import wrap_model_xla_fsdp

    xs.set_global_mesh(MESH)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, attention_dropout=0.2, use_cache=False, **sizes
    )

    def program(checkpoints, wrap):
        settings = {"min_num_params": 0, "xla_fsdp_grad_ckpt": checkpoints}
        arguments = types.SimpleNamespace(fsdp_config=settings, xla_fsdp_config={})
        model = transformers.LlamaForCausalLM(config).to("xla")
        model = wrap(wrap_model_xla_fsdp(model, arguments, True))
        optimizer = sgd(model)
        for _ in range(3):
            xs.mark_sharding(tokens := torch.randint(64, (8, 4)).to("xla"), MESH, ("fsdp", None))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
        layouts.append(partitioned.layout_of(partitioned.latest()))
        return [param.cpu() for param in model.parameters()]

    for checkpoints in (False, True):
        layouts = []
        actual, expected, nodes = both(functools.partial(program, checkpoints))
        assert_same_outcome(actual, expected)
        usual, captured = layouts
        assert nodes == 3 * 2 and captured == usual, (nodes, usual, captured)
        assert usual.barriers == 2 + 2 * checkpoints and usual.collectives, usual


run_checks(
    a_sharded_model,
    a_step_with_sharded_state,
    sharding_inside_the_model,
    fsdp_v2,
    marking_an_input,
    llama_as_the_trainer_wraps_it,
)
