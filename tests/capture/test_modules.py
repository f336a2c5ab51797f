"""A captured module is the module it was, and capture leaves nothing behind in the process."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from capture.runs import Job, Net, assert_equal, on_cpu, start
from torch import nn

import xla_optim

from support.training import sync

pytestmark = pytest.mark.xla
parts = pytest.mark.parametrize("part", ["model", "step"])


def description(model):
    return {
        "class": type(model),
        "text": repr(model),
        "attributes": sorted(name for name in dir(model) if not name.startswith("_")),
        "keys": list(model.state_dict()),
        "modules": [(name, id(x)) for name, x in model.named_modules()],
        "parameters": [(name, id(x)) for name, x in model.named_parameters()],
        "signature": inspect.signature(model.forward),
    }


def test_it_is_captured_in_place():
    job = Job(xla_optim.capture, part=None)
    before = description(job.model)
    assert xla_optim.capture(job.model) is job.model
    assert job.run(3).traced.products == 0
    assert description(job.model) == before


def test_capturing_twice_or_both_parts_does_no_harm():
    outcomes = []
    for wrap in (lambda x: x, xla_optim.capture):
        start()
        job = Job(wrap, "step")
        wrap(wrap(job.model))
        outcomes.append(job.run(3).outcome())
    assert_equal(*outcomes)
    assert job.traced.products == 0


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_copy_computes_with_its_own_weights():
    model = Job(xla_optim.capture).run(3).model.eval()
    inputs, reference = torch.randn(5, 4).to("xla"), Net().to("xla").eval()
    reference.load_state_dict(on_cpu(dict(model.state_dict())))
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), saved_and_loaded(model)]
    model.head.bias.data.add_(1)
    for twin in twins:
        assert type(twin) is Net and list(twin.state_dict()) == list(reference.state_dict())
        assert_equal(twin(inputs).cpu(), reference(inputs).cpu())
    assert not torch.equal(model(inputs).cpu(), reference(inputs).cpu())


def test_a_pickle_loads_without_this_package():
    model = Job(xla_optim.capture).run(2).model
    assert b"xla_optim" not in pickle.dumps(model)


def test_other_instances_of_the_class_are_left_alone():
    captured, other = Job(xla_optim.capture).run(3), Job(lambda x: x).run(3)
    assert captured.traced.products == 0 < other.traced.products


def test_off_xla_it_only_calls():
    model = Net(norm=nn.BatchNorm1d)
    results = []
    for candidate in (copy.deepcopy(model), xla_optim.capture(model)):
        torch.manual_seed(0)
        candidate(torch.randn(5, 4)).sum().backward()
        results.append([dict(candidate.state_dict()), [x.grad for x in candidate.parameters()]])
    assert_equal(*results)


def dynamo_settings():
    config = torch._dynamo.config
    return {name: repr(getattr(config, name)) for name in config._config}


@parts
def test_no_setting_of_dynamo_changes(part):
    seen = []

    def backend(graph, examples):
        seen.append(dynamo_settings())
        return graph

    def compile_something():
        torch.compile(lambda x: x + 1, backend=backend, dynamic=False)(torch.ones(len(seen) + 2))

    compile_something()
    before = dynamo_settings()
    assert Job(xla_optim.capture, part).run(3).traced.products == 0
    assert dynamo_settings() == before
    compile_something()
    assert seen[1] == seen[0]


@pytest.mark.filterwarnings("ignore:xla_optim.capture")
def test_the_users_own_compile_inside_a_captured_function_keeps_its_settings():
    seen = []

    def backend(graph, examples):
        seen.append(dynamo_settings())
        return graph

    # Or Dynamo would inline the inner function, and never call its back end.
    @torch.compiler.disable
    def own(size):
        return torch.compile(lambda x: x + 1, backend=backend, dynamic=False)(torch.ones(size))

    def step(x, size):
        own(size)
        return x * 2

    step(torch.ones(2).to("xla"), 2)
    assert xla_optim.capture(step)(torch.ones(2).to("xla"), 3).tolist() == [2, 2]
    assert len(seen) == 2 and seen[1] == seen[0]


@parts
def test_a_dropped_model_is_freed(part):
    def step(model, optimizer, inputs):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    # The function outlives the model.
    step, job = xla_optim.capture(step) if part == "step" else step, Job(lambda x: x)
    if part == "model":
        xla_optim.capture(job.model)
    for _ in range(3):
        step(job.model, job.optimizer, job.batch())
        sync()
    held = [weakref.ref(x) for x in (job.model, job.optimizer, *job.model.parameters())]
    del job
    gc.collect()
    assert [type(x()) for x in held if x() is not None] == []
