"""Whatever the user changes between calls takes effect at once."""

import contextlib
import copy
import gc
import io
import random
from unittest import mock

import numpy as np
import pytest
import torch
from capture.runs import Job, Net, assert_as_uncaptured, assert_equal, both, compare, on_cpu
from torch import nn

from support.training import sync

pytestmark = pytest.mark.xla
parts = pytest.mark.parametrize("part", ["model", "step"])


def seed_device(seed):
    import torch_xla

    torch_xla.manual_seed(seed)


def replace_layer(job):
    job.model.layers[1] = nn.Linear(4, 4).to("xla")
    job.model.layers[1].requires_grad_(job.model.layers[0].weight.requires_grad)


def state_of(job):
    return job.optimizer.state[job.model.head.weight]


def load_weights(job):
    job.model.load_state_dict({key: x.cpu() / 2 for key, x in job.model.state_dict().items()})


def double_linear_outputs(module, inputs, output):
    return 2 * output if isinstance(module, nn.Linear) else None


def patch_linear(job):
    def forward(self, x):
        return nn.functional.linear(x, self.weight) - self.bias

    return mock.patch.object(nn.Linear, "forward", forward)


# Those that return a context manager are undone again.
HOOKS = {
    "forward hook": lambda job: job.model.head.register_forward_hook(double_linear_outputs),
    "pre-hook": lambda job: job.model.layers[1].register_forward_pre_hook(lambda _, x: -x[0]),
    "hook on the root": lambda job: job.model.register_forward_hook(lambda _, x, y: y + 1),
    "gradient hook": lambda job: job.model.head.weight.register_hook(lambda grad: -grad),
    "global hook": lambda job: nn.modules.module.register_module_forward_hook(
        double_linear_outputs
    ),
    "patched class": patch_linear,
}
EDITS = {
    "edit a weight": lambda job: job.model.layers[0].weight.data.mul_(0.5),
    "replace data": lambda job: setattr(job.model.head.bias, "data", torch.ones(1).to("xla")),
    "load weights": load_weights,
    "edit state": lambda job: state_of(job)["momentum_buffer"].zero_(),
    "replace state": lambda job: state_of(job).update(momentum_buffer=torch.ones(1, 4).to("xla")),
    "drop state": lambda job: job.optimizer.state.clear(),
    "load state": lambda job: job.optimizer.load_state_dict(
        copy.deepcopy(job.optimizer.state_dict())
    ),
    "edit a tensor": lambda job: job.weight.fill_(0.5),
    "replace a tensor": lambda job: setattr(job, "weight", torch.full((1,), 3.0).to("xla")),
    "seed": lambda job: seed_device(5),
    "replace a layer": replace_layer,
    "attribute": lambda job: setattr(job.model, "gain", 4.0 - job.model.gain),
    "switch mode": lambda job: job.model.train(not job.model.training),
    "freeze": lambda job: (x := job.model.layers[0].weight).requires_grad_(not x.requires_grad),
    "option": lambda job: job.optimizer.param_groups[0].update(maximize=True),
    "shape": lambda job: setattr(job, "rows", 8 - job.rows),
}


@parts
def test_each_edit(part):
    def script(job):
        job.run(2)
        for edit in EDITS.values():
            edit(job)
            job.run(1)
        job.run(2)

    compare(script, part)


@pytest.mark.parametrize(
    ("part", "hook"),
    [
        *(("model", hook) for hook in HOOKS if hook not in ("global hook", "patched class")),
        ("model", "global hook"),
        ("model", "patched class"),
        *(("step", hook) for hook in ("gradient hook", "global hook", "patched class")),
    ],
)
def test_a_hook_or_patch_that_comes_late_and_goes_again(part, hook):
    def script(job):
        with HOOKS[hook](job.run(3)):
            job.run(2)
        job.run(2)

    compare(script, part)


def test_objects_that_the_collector_has_frozen_are_seen():
    def script(job):
        gc.freeze()
        try:
            job.run(3).weight.fill_(0.5)
            job.run(2)
        finally:
            gc.unfreeze()

    compare(script, "step")


def with_batch_norm():
    return Net(norm=nn.BatchNorm1d)


@parts
def test_a_copy_of_the_best_weights_outlives_more_steps(part):
    """torch_xla 2.5.1 loses the copy's buffers by itself."""

    def script(job):
        best = with_batch_norm().to("xla")
        best.load_state_dict(job.run(3).model.state_dict())
        expected = on_cpu(dict(job.model.state_dict()))
        job.run(3)
        assert_equal(on_cpu(dict(best.state_dict())), expected)

    compare(script, part, build=with_batch_norm)


@parts
def test_two_batch_norms_loaded_from_a_checkpoint(part):
    def script(job):
        torch.save(on_cpu(dict(job.run(3).model.state_dict())), file := io.BytesIO())
        for _ in range(2):
            job.model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            job.run(3)
        assert [norm.num_batches_tracked.item() for norm in job.model.norms] == [6, 6]
        # torch_xla keeps one buffer for each scalar value, which the counts may have shared.
        assert (torch.tensor(3).to("xla") + 1).item() == 4

    compare(script, part, build=with_batch_norm)


def test_a_branch_on_a_python_counter():
    def program(wrap):
        model, state, taken = Net().to("xla"), {"calls": 0}, []

        @wrap
        def step(x):
            y = model(x)
            if state["calls"] % 10 == 0:
                taken.append(state["calls"])
                y = -y
            state["calls"] += 1
            return y.detach()

        outputs = [(step(torch.randn(5, 4).to("xla")), sync())[0] for _ in range(110)]
        assert taken == list(range(0, 110, 10))
        return outputs

    assert_as_uncaptured(program, nodes=110, may_warn=True)


def test_a_rare_branch_on_a_draw_from_numpy():
    def program(wrap):
        generator, ones = np.random.default_rng(0), torch.ones(2).to("xla")
        step = wrap(lambda x: -x if generator.random() < 0.1 else x + 1)
        return [step(ones).tolist() for _ in range(40)], generator.random()

    results, _ = assert_as_uncaptured(program, nodes=5, may_warn=True)
    assert 0 < results.count([-1, -1]) < 10


def test_seeding_the_device_inside_the_function():
    def program(wrap):
        @wrap
        def noisy(x, seed):
            seed_device(seed)
            return x + torch.rand_like(x)

        return [noisy(torch.zeros(3).to("xla"), seed).tolist() for seed in (1, 1, 1, 1, 2, 1)]

    results = assert_as_uncaptured(program, nodes=6, may_warn=True)
    assert results[0] == results[3] == results[5] != results[4]


@parts
def test_device_noise_is_fresh_with_no_sync_between_calls(part):
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    def program(wrap):
        noise, zeros = (
            wrap(Noise() if part == "model" else Noise().forward),
            torch.zeros(3).to("xla"),
        )
        return torch.stack([noise(zeros) for _ in range(6)] + [torch.rand_like(zeros)])

    assert len(assert_as_uncaptured(program, nodes=6).unique()) == 21


def test_python_state_and_side_effects_count_on_every_call():
    class Logging(Job):
        scale = 2.5

        def step(self, inputs):
            self.last = self.model(inputs).detach() * self.scale
            self.losses.append(self.last.sum())
            return super().step(inputs)

    def script(job):
        job.run(4).scale = 3.0
        job.losses.append(job.run(3).last)

    # The growing list cuts the recording, so the first pass has a forward node of its own.
    assert len(compare(script, "step", nodes=3, kind=Logging, may_warn=True).losses) == 15


def keep_a_copy(job):
    job.kept.append(copy.deepcopy(job.model))


def run_the_copies(job):
    with torch.no_grad():
        job.losses += [model(job.batch()).cpu() for model in job.kept]


def raise_in_a_hook(job):
    def refuse(*_):
        raise ZeroDivisionError

    with job.model.head.register_forward_hook(refuse), pytest.raises(ZeroDivisionError):
        job.call(job.batch())
    sync()


def toggle_a_hook(name):
    def toggle(job):
        if name in job.hooks:
            job.hooks.pop(name).close()
        else:
            job.hooks[name] = contextlib.ExitStack()
            job.hooks[name].enter_context(HOOKS[name](job))

    return toggle


ACTIONS = (
    EDITS
    | {name: toggle_a_hook(name) for name in HOOKS}
    | {"copy": keep_a_copy, "run the copies": run_the_copies, "raise": raise_in_a_hook}
)


@pytest.mark.parametrize(("part", "seed"), [("model", 0), ("model", 1), ("step", 2), ("step", 3)])
def test_random_sequences_of_actions(part, seed):
    generator = random.Random(seed)
    names = ["copy", "raise", *generator.sample(list(ACTIONS), 4), *generator.sample([*HOOKS], 1)]
    names = generator.sample(names, len(names)) + generator.choices(names, k=3)
    print(names)

    def program(wrap):
        job = Job(wrap, part).run(2)
        job.kept, job.hooks = [], {}
        try:
            for name in names:
                ACTIONS[name](job)
                job.run(1)
            run_the_copies(job)
        finally:
            for hook in job.hooks.values():
                hook.close()
        warm.append(job.run(2).traced)
        return job.outcome()

    warm = []
    actual, expected, _ = both(program, may_warn=True)
    assert_equal(actual, expected)
    assert warm[1].products == 0 < warm[0].products and warm[1].nodes == 2
