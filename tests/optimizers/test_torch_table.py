"""Every configuration and error input of torch's own optimizer tests, against our classes."""

import inspect

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import xla_optim

from support import cases
from support.training import assert_same, make_params, to_device, train

INFOS = [info for info in optim_db if hasattr(xla_optim, info.optim_cls.__name__)]
over_optimizers = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.optim_cls.__name__)
ON_TORCH_2_9 = xla_optim.config.torch_release() == (2, 9)


@over_optimizers
def test_signature_defaults_and_groups_are_torchs(info):
    ours = getattr(xla_optim, info.optim_cls.__name__)
    expected, actual = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (info.optim_cls, ours)
    )
    params = make_params(cases.MATRICES)
    if ON_TORCH_2_9:
        assert actual[:-1] == expected
        assert ours(params).defaults == info.optim_cls(params).defaults
    assert ours(params).defaults.items() >= info.optim_cls(params).defaults.items()


@over_optimizers
def test_configurations(info, device):
    # The table for CUDA is the longer one: it adds capturable=True and tensor options.
    inputs = info.optim_inputs_func(device="cuda")
    assert inputs
    for optim_input in inputs:
        case = cases.Case(info.optim_cls.__name__, optim_input.kwargs)
        ours = train(case.ours(make_params(case.shapes, device)), 8)
        plain = {"capturable": False} if "capturable" in case.options else {}
        reference = train(case.reference(make_params(case.shapes), **plain), 8)
        assert_same(ours, reference, **{**case.tolerance, "rtol": 2e-5})


@over_optimizers
def test_flags_agree(info):
    case = cases.Case(info.optim_cls.__name__, {})
    for flag in info.supported_impls:
        params = [p.detach() for p in make_params(case.shapes)]
        ours = train(case.ours(params, **{flag: True}), 3)
        assert_same(ours, train(case.reference(make_params(case.shapes)), 3))


def moved(params, device, done):
    """The same structure on another device. A tensor that appears twice still does."""
    if isinstance(params, torch.Tensor):
        if id(params) not in done:
            done[id(params)] = copy = to_device(params.detach(), device).requires_grad_()
            copy.grad = None if params.grad is None else to_device(params.grad, device)
        return done[id(params)]
    if isinstance(params, dict):
        return {key: moved(value, device, done) for key, value in params.items()}
    if isinstance(params, list | tuple):
        return type(params)(moved(item, device, done) for item in params)
    return params


@over_optimizers
def test_error_inputs(info, device):
    ours = getattr(xla_optim, info.optim_cls.__name__)
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = error.optimizer_error_input
        params = make_params([(2, 3)]) if given.params is None else given.params
        params = moved(params, device, {})
        if device == "xla" and "foreach=True" in error.error_regex:
            assert ours(params, **given.kwargs).defaults["foreach"]  # `foreach` is moot on XLA.
            continue
        expect = pytest.warns if issubclass(error.error_type, Warning) else pytest.raises
        if error.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with expect(error.error_type, match=error.error_regex):
                ours(params, **given.kwargs)
        else:
            optimizer = ours(params, **given.kwargs)
            with expect(error.error_type, match=error.error_regex):
                optimizer.step()
