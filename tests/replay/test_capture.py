"""A captured step equals the traced one, and never runs on a stale graph."""

import copy
import gc
import random
import warnings

import pytest
import torch
from torch import nn

import xla_optim

from support.training import assert_identical, sync, xla_counts

pytestmark = [pytest.mark.xla, pytest.mark.core]


class Job:
    """A small training run, captured or not."""

    def __init__(self, captured, build=None, inside=lambda job, loss: loss, **options):
        import torch_xla

        torch.manual_seed(0)
        torch_xla.manual_seed(0)
        layers = [
            nn.Linear(4, 6),
            nn.Dropout(0.2),
            nn.Linear(6, 6),
            nn.Linear(6, 6),
            nn.Linear(6, 1),
        ]
        self.model = (build() if build else nn.Sequential(*layers)).to("xla")
        trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = xla_optim.AdamW(trained, lr=0.01, **options)
        self.inside, self.traces, self.losses = inside, 0, []
        self.weight, self.total = (torch.full((1,), x).to("xla") for x in (2.0, 0.0))
        self.call = xla_optim.capture(self.step) if captured else self.step
        self.batch = lambda: torch.randn(5, 4)
        sync()

    def step(self, inputs, *, update=True):
        self.traces += 1
        loss = self.inside(self, (self.model(inputs).square().mean() * self.weight).sum())
        loss.backward()
        self.total += loss.detach()
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss.detach(), "name": "mean square"}

    def run(self, steps, after=lambda: None, **arguments):
        for _ in range(steps):
            result = self.call(self.batch().to("xla"), **arguments)
            after()
            sync()
            self.losses.append(result["loss"].item())
        return self

    def outcome(self):
        tensors = [self.total, *self.model.state_dict().values()]
        grads = [param.grad for param in self.model.parameters() if param.grad is not None]
        return self.losses, [tensor.cpu() for tensor in (*tensors, *grads)]


def compare(script, **options):
    """Runs `script(job)` with and without capture, and returns the captured job."""
    jobs = []
    for captured in (False, True):
        jobs.append(Job(captured, **options))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "xla_optim.capture")
            script(jobs[-1])
    torch.testing.assert_close(jobs[1].outcome(), jobs[0].outcome(), rtol=0, atol=0)
    assert_identical(jobs[1].optimizer, jobs[0].optimizer)
    return jobs[1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, x):
        x = self.stem(x)
        return (x + self.block(x)).relu().mean((2, 3))


class AdaptedGPT(nn.Module):
    """A frozen GPT-2 block with dropout, and a low-rank adapter."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(16, 8).requires_grad_(False)
        self.block = nn.TransformerEncoderLayer(
            8, 2, 16, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.block.requires_grad_(False)
        self.adapter = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(8, 2, False), nn.Linear(2, 8, False)
        )

    def forward(self, tokens):
        x, mask = (
            self.tokens(tokens),
            nn.Transformer.generate_square_subsequent_mask(6, tokens.device),
        )
        return self.block(x + self.adapter(x), mask, is_causal=True) @ self.tokens.weight.T


@pytest.mark.parametrize(
    ("build", "batch", "options"),
    [
        (
            None,
            lambda: torch.randn(5, 4),
            {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9},
        ),
        (Residual, lambda: torch.randn(2, 1, 6, 6), {}),
        (AdaptedGPT, lambda: torch.randint(16, (2, 6)), {}),
    ],
    ids=["mlp", "resnet", "gpt"],
)
def test_two_hundred_steps_are_identical(build, batch, options):
    def script(job):
        job.batch, schedule = batch, torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.01, 201)
        job.run(200, schedule.step)

    assert compare(script, build=build, **options).traces <= 9


def test_replays_compile_and_read_nothing_and_need_no_sync():
    job = Job(True, max_grad_norm=1.0).run(4)
    inputs = [job.batch().to("xla") for _ in range(10)]
    with xla_counts() as counts:
        losses = [job.call(x)["loss"] for x in inputs]
    assert (counts.compiles, counts.host_reads, counts.executions, job.traces) == (0, 0, 10, 4)
    norm = job.optimizer.grad_norm.item()
    expected = Job(False, max_grad_norm=1.0).run(14)
    assert [loss.item() for loss in losses] == expected.losses[4:]
    assert norm == expected.optimizer.grad_norm.item()


def test_every_buffer_is_donated():
    job = Job(True, lambda: nn.Sequential(nn.Linear(4, 23), nn.BatchNorm1d(23)))
    with xla_counts() as counts:
        job.run(3)
    # Four parameters, the moments of a matrix and of a pack, three buffers and the total.
    assert counts.aliased == [12, 12]


def replace_layer(job):
    job.model[2] = nn.Linear(6, 6).to("xla").requires_grad_(False)


def evaluate(job):
    with job.optimizer.averaged(), torch.no_grad():
        job.losses.append(job.model(torch.ones(1, 4).to("xla")).item())


def under_autocast(job):
    for _ in range(3):
        with torch.autocast("xla", dtype=torch.bfloat16):
            job.run(1)


def state_of(job):
    return job.optimizer.state[job.model[2].weight]


CHANGES = {
    "shape": lambda job: setattr(job, "batch", lambda: torch.randn(3, 4)),
    "eval": lambda job: job.model[1].eval(),
    "freeze": lambda job: job.model[0].weight.requires_grad_(False),
    "replace a layer": replace_layer,
    "replace data": lambda job: setattr(job.model[0].bias, "data", torch.ones(6).to("xla")),
    "edit a weight": lambda job: job.model[0].weight.data.mul_(0.5),
    "edit state": lambda job: state_of(job)["exp_avg"].zero_(),
    "edit a count": lambda job: state_of(job)["step"].fill_(50),
    "replace state": lambda job: state_of(job).update(exp_avg=torch.ones(6, 6).to("xla")),
    "drop state": lambda job: job.optimizer.state.clear(),
    "flag": lambda job: job.optimizer.param_groups[0].update(maximize=True),
    "checkpoint": lambda job: job.optimizer.load_state_dict(
        copy.deepcopy(job.optimizer.state_dict())
    ),
    "edit a tensor": lambda job: job.weight.fill_(0.5),
    "replace a tensor": lambda job: setattr(job, "weight", torch.full((1,), 3.0).to("xla")),
    "replace a tensor and keep it": lambda job: vars(job).update(
        old=job.weight, weight=job.weight + 1
    ),
    "forward hook": lambda job: job.model[0].register_forward_hook(lambda _, x, y: 2 * y),
    "accumulate": lambda job: [job.run(2, update=False).run(1) for _ in range(3)],
    "evaluate": evaluate,
    "autocast": under_autocast,
    "seed": lambda job: __import__("torch_xla").manual_seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.once
def test_a_change_between_calls_takes_effect_at_once(change):
    def script(job):
        CHANGES[change](job.run(4))
        traces = job.run(1).traces
        job.replayed = job.run(2).traces - traces < 2

    assert compare(script, ema_decay=0.9).replayed


def test_objects_that_the_collector_has_frozen_are_seen():
    def script(job):
        gc.freeze()
        try:
            job.run(3).weight.fill_(0.5)
            job.run(2)
            assert gc.get_freeze_count()
        finally:
            gc.unfreeze()

    assert compare(script, build=lambda: nn.Linear(4, 1)).traces < 5


def test_a_dtype_is_a_variant():
    double = xla_optim.capture(lambda x: x + x)
    for dtype in [torch.float32] * 3 + [torch.int32] * 3:
        result = double(torch.ones(2, dtype=dtype).to("xla")).cpu()
        assert (result.dtype, result.tolist()) == (dtype, [2, 2])


@pytest.mark.filterwarnings("error:xla_optim.capture")
@pytest.mark.parametrize("first", [0.0, 1.0, 2.0])
def test_arguments_may_change_in_place_or_be_scalars(first):
    @xla_optim.capture
    def add(total, step):
        total += step * 2.0

    total = torch.zeros(2).to("xla")
    for step in (first, first, 3.0, 1.0, 5.0, 7.0, 0.0):
        add(total, torch.tensor(step).to("xla"))
    assert total.tolist() == [32 + 4 * first] * 2


@pytest.mark.filterwarnings("error:xla_optim.capture")
def test_a_scalar_is_not_taken_for_an_equal_number():
    a, b = (torch.tensor(2.5).to("xla") for _ in range(2))
    compute, ones = xla_optim.capture(lambda x: (x * a + 2.5) * b), torch.ones(1).to("xla")
    assert [compute(ones).item() for _ in range(5)] == [12.5] * 5
    a.fill_(4.0)
    assert compute(ones).item() == 16.25


def test_several_optimizers_and_hooks():
    def script(job):
        job.optimizer = xla_optim.combine(
            xla_optim.Muon([job.model[2].weight]),
            xla_optim.NAdam(job.model[0].parameters()),
            max_grad_norm=1.0,
        )
        other, job.seen = xla_optim.SGD(job.model[4].parameters(), momentum=0.9), []
        job.optimizer.register_step_pre_hook(
            lambda o, *_: o.param_groups[1].update(lr=0.01 / (1 + len(job.losses)))
        )
        other.register_step_post_hook(lambda *_: job.seen.append(1))

        def step(inputs):
            job.traces += 1
            loss = job.model(inputs).square().mean()
            loss.backward()
            other.step()
            job.optimizer.step()
            job.model.zero_grad()
            return {"loss": loss.detach()}

        job.call = step if job.call == job.step else xla_optim.capture(step)
        job.run(12)

    job = compare(script)
    assert (len(job.seen), job.traces) == (12, 4)


def test_the_profiler_sees_every_step_and_no_fault():
    job = Job(True)
    with xla_optim.profile() as report:
        for _ in range(12):
            job.call(job.batch().to("xla"))
            sync()
    assert (len(report.steps), report.findings) == (12, [])
    assert job.traces == 4


OBSTACLES = {
    "reads a value": lambda job, loss: loss * (loss.item() > -1),
    "falls back to the CPU": lambda job, loss: loss + torch.unique(job.weight).sum(),
    "it syncs": lambda job, loss: (sync(), loss)[1],
    "Adam is not one of": lambda job, loss: (torch.optim.Adam([job.weight]).step(), loss)[1],
    "steps a scheduler": lambda job, loss: (job.schedule.step(), loss)[1],
    "random numbers on the host": lambda job, loss: loss * (random.random() < 2),
    "keeps a new tensor": lambda job, loss: (setattr(job, "last", 2 * loss.detach()), loss)[1],
    "a number changed from": lambda job, loss: loss * (job.traces + 1.5),
    "operations or their constants changed": lambda job, loss: (
        loss.abs() if job.traces % 2 else loss
    ),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("cause", OBSTACLES)
@pytest.mark.once
def test_what_cannot_be_replayed_runs_as_usual_with_one_warning(cause):
    jobs = []
    for captured in (False, True):
        jobs.append(job := Job(captured, lambda: nn.Linear(4, 1), OBSTACLES[cause]))
        job.schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.run(6)
    (warning,) = [x for x in caught if "capture" in str(x.message)]
    assert cause in str(warning.message)
    assert warning.filename.endswith(("test_capture.py", "training.py"))
    assert job.traces == 6
    torch.testing.assert_close(jobs[1].outcome(), jobs[0].outcome(), rtol=0, atol=0)


def test_python_state_that_changes_late_is_found():
    job = Job(True, lambda: nn.Linear(4, 1), lambda job, loss: loss * job.scale)
    job.scale = 2.5
    job.run(9).scale = 3.0
    with pytest.warns(RuntimeWarning, match=r"a number changed from 2\.5 to 3"):
        job.run(7)


def test_an_exception_leaves_everything_usable():
    def script(job):
        job.run(5)
        with (
            job.optimizer.register_step_pre_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            job.call(torch.ones(5, 4).to("xla"))
        job.optimizer.zero_grad()
        job.total.zero_()
        job.run(3)

    assert compare(script, build=lambda: nn.Linear(4, 1)).traces < 8


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr("xla_optim.replay.captured._MAX_MISSES", 3)
    scale = xla_optim.capture(lambda x, factor: x * factor)
    with pytest.warns(RuntimeWarning, match="differ on every call"):
        results = [scale(torch.ones(2).to("xla"), x + 2.0)[0].item() for x in range(6)]
    assert results == [2, 3, 4, 5, 6, 7]
