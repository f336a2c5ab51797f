"""Ordinary training loops give the same numbers under capture, and really are captured."""

import gc

import pytest
import torch
from capture.runs import Job, Mixed, Net, adamw, assert_as_uncaptured, both, compare, traced
from torch import nn

import xla_optim

from support.training import sync, xla_counts

pytestmark = pytest.mark.xla
parts = pytest.mark.parametrize("part", ["model", "step"])


def with_batch_norm():
    return Net(norm=nn.BatchNorm1d)


@parts
def test_dropout_batch_norm_and_a_schedule(part):
    def optimizer(model):
        return xla_optim.AdamW(model.parameters(), max_grad_norm=1.0, skip_nonfinite=True)

    def script(job):
        schedule = torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.01, 31)
        for _ in range(30):
            job.run(1)
            schedule.step()

    compare(script, part, build=with_batch_norm, optimizer=optimizer)


@parts
def test_an_optimizer_of_torchs(part):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    compare(lambda job: job.run(4), part, optimizer=optimizer)


def test_recording_leaves_no_tensor_behind_and_each_shape_compiles_once():
    model = nn.Sequential(nn.Linear(37, 41), nn.GELU(), nn.Linear(41, 1)).to("xla")
    optimizer = xla_optim.AdamW(xla_optim.capture(model).parameters())
    sync()
    with xla_counts() as counts:
        for rows in (4, 4, 4, 5, 5, 5, 6, 6, 6):
            model(torch.randn(rows, 37).to("xla")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            sync()
    assert counts.compiles == 3
    assert not any(type(x).__name__ == "_TrialRun" for x in gc.get_objects())


@parts
def test_a_warm_step_is_one_launch_that_donates_as_usual(part):
    def counts_of(job):
        for _ in range(2):
            batches = [job.batch() for _ in range(5)]
            with xla_counts() as counts:
                for batch in batches:
                    job.call(batch)
                    if job.part == "model":
                        sync()
        return counts

    counts = counts_of(Job(xla_optim.capture, part))
    assert (counts.compiles, counts.host_reads, counts.executions) == (0, 0, 5)
    assert counts.fallbacks == []

    def donated(wrap):
        # A width of its own, since the figure is taken only when a program is compiled.
        width = {"model": 23, "step": 29}[part] + (wrap is xla_optim.capture)
        job = Job(wrap, part, lambda: nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)))
        sync()
        with xla_counts() as counts:
            job.run(3)
        return counts.aliased[-1]

    assert donated(xla_optim.capture) >= donated(lambda x: x) > 0


def test_a_captured_model_leaves_the_launch_to_the_loop():
    job = Job(xla_optim.capture).run(3)
    batch = job.batch()
    with xla_counts() as counts:
        job.call(batch)
    sync()
    assert (counts.executions, job.traced.products) == (0, 0)


@parts
def test_gradient_accumulation(part):
    compare(lambda job: [job.run(2, update=False).run(1) for _ in range(3)], part)


def test_several_passes_in_one_graph():
    def script(job):
        for _ in range(3):
            with traced() as job.traced:
                first, second = job.model(job.batch()), job.model(job.batch())
                (first * second).mean().backward()
                job.optimizer.step()
                job.optimizer.zero_grad()
                sync()

    compare(script, nodes=4)


def test_evaluation_between_steps():
    def script(job):
        for _ in range(3):
            job.run(2).model.eval()
            with torch.no_grad(), traced() as job.traced:
                output = job.model(job.batch())
            assert not output.requires_grad
            job.losses.append(output.cpu())
            job.model.train()

    compare(script, nodes=1, build=with_batch_norm)


def test_tied_weights():
    def build():
        model = Net().to("xla")  # Moving it would untie them.
        model.layers[1].weight = model.layers[0].weight
        return model

    job = compare(lambda job: job.run(4), build=build)
    assert job.model.layers[1].weight is job.model.layers[0].weight


@parts
def test_autocast(part):
    def program(wrap):
        job = Mixed(wrap, part).run(4)
        return job.outcome(), job.traced.products

    (actual, products), (expected, usual_products), nodes = both(program)
    # XLA may leave out a rounding to bfloat16. jobs/capture_hosts.py forbids that, and is exact.
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)
    assert products == 0 < usual_products and nodes == 8


@parts
def test_checkpointing_of_torch_xla(part):
    from torch_xla.utils.checkpoint import checkpoint

    class Checkpointed(Net):
        def block(self, x):
            return self.dropout(self.layers[1](x).tanh())

        def forward(self, x):
            return self.head(checkpoint(self.block, self.layers[0](x)))

    compare(lambda job: job.run(4), part, nodes=2, build=Checkpointed)


def test_backward_outside_a_captured_function():
    def script(job):
        loss_of = job.wrap(lambda x: job.model(x).square().mean())
        for _ in range(4):
            with xla_counts() as counts, traced() as job.traced:
                loss_of(job.batch()).backward()
                job.optimizer.step()
                job.optimizer.zero_grad()
                sync()
        assert (counts.compiles, counts.executions) == (0, 1)

    compare(script, part=None)


@parts
def test_an_optimizer_over_the_head_only(part):
    def optimizer(model):
        return adamw(model.head)

    def script(job):
        job.run(4)
        with xla_counts() as counts:
            job.run(2)
        assert counts.compiles == 0 and job.model.layers[0].weight.grad is not None

    compare(script, part, optimizer=optimizer)


@parts
def test_a_device_loader_that_uploads_from_its_thread(part):
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    def script(job):
        batches = list(torch.randn(40, 5, 4, generator=job.data))
        sizes = {"loader_prefetch_size": 2, "device_prefetch_size": 1}
        for batch in MpDeviceLoader(batches, torch_xla.device(), **sizes):
            with traced() as job.traced:
                job.losses.append(job.call(batch)["loss"])

    assert len(compare(script, part).losses) == 40


def test_sixty_four_length_buckets():
    products = []

    def program(wrap):
        layers = nn.Linear(2, 2, bias=False), *(nn.Tanh() for _ in range(7))
        model = wrap(nn.Sequential(*layers).to("xla"))
        # One graph for all the lengths, or compiling 64 of them would take most of the time.
        for _ in range(2):
            with traced() as counts:
                outputs = [model(torch.randn(length, 2).to("xla")) for length in range(1, 65)]
                (outputs := torch.cat(outputs)).sum().backward()
            products.append(counts.products)
            if len(products) % 2:
                model.zero_grad()
        return outputs, model[0].weight.grad

    assert_as_uncaptured(program, nodes=4 * 64)
    assert products[3] == 0 < products[1]


def test_several_optimizers_their_hooks_and_a_scheduler_inside():
    def script(job):
        layers, seen = job.model.layers, []
        job.optimizer = xla_optim.NAdam(layers.parameters())
        other = xla_optim.SGD(job.model.head.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(other, 2)
        job.optimizer.register_step_pre_hook(
            lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.01 / (1 + len(seen)))
        )
        other.register_step_post_hook(lambda *_: seen.append(1))

        @job.wrap
        def step(inputs):
            loss = job.model(inputs).square().mean()
            loss.backward()
            other.step()
            job.optimizer.step()
            schedule.step()
            job.model.zero_grad()
            return {"loss": loss.detach()}

        job.call = step
        job.run(6)
        assert (len(seen), schedule.last_epoch) == (6, 6)

    compare(script, part=None)


@parts
def test_the_profiler_sees_every_step_and_no_fault(part):
    job = Job(xla_optim.capture, part)
    sync()
    with xla_optim.profile() as report:
        for _ in range(12):
            job.call(job.batch())
            sync()
    assert (len(report.steps), report.findings) == (12, [])
    assert job.run(1).traced.products == 0
