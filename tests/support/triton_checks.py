"""Run as a program, because Triton decides at import whether it interprets."""

import os
import re
import sys
import warnings
from unittest import mock

import torch
import triton

import xla_optim
from xla_optim import ops
from xla_optim.backends.fused import kernel, triton_kernel, triton_source
from xla_optim.ir.primitives import Op
from xla_optim.step import kernel_trial

from support import cases
from support.graphs import captured
from support.rules import elementwise_mix, optimizer_for, reductions_mix
from support.training import assert_same, backends_of, give_grads, make_params, params_of, train

SHAPES = [(5, 3), (0,), (1104,), ()]
# Several tiles along each axis, with and without the aligned path.
FACTORED = [(40, 72), (19, 70), (70, 3, 5), (1104,), (1, 6), ()]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FUSED = [case for case in cases.ALL if not case.multiplies]


def every_primitive():
    plain = optimizer_for(lambda p, g, state, hyper: (elementwise_mix(ops, p, g, hyper.lr), {}))
    reducing = optimizer_for(lambda p, g, state, hyper: (reductions_mix(ops, p, g), {}))
    return [(plain, dtype, SHAPES) for dtype in DTYPES[:2]] + [(reducing, DTYPES[0], [(9, 20, 72)])]


def runs_of(table, factored):
    runs = [
        (case.ours, dtype, factored if "factor" in case.name else SHAPES) for case, dtype in table
    ]
    return runs + every_primitive()


def trained(build, dtype, shapes, backend, steps):
    os.environ["XLA_OPTIM_BACKEND"] = backend
    optimizer = build(make_params(shapes, dtype=dtype))
    assert backends_of(train(optimizer, steps)) == {backend}
    return optimizer


def interpret():
    table = [(case, torch.float32) for case in FUSED]
    table += [(case, dtype) for case in FUSED if case in cases.ONE_EACH for dtype in DTYPES[1:]]
    table = [(case.in_dtype(dtype), dtype) for case, dtype in table]
    runs = runs_of(table + cases.FEATURES, FACTORED)
    confirm = kernel_trial.confirm
    for number, (build, dtype, shapes) in enumerate(runs):
        # To save time, only the features and the primitives also have to pass their trial.
        kernel_trial.confirm = confirm if number >= len(table) else lambda *_: None
        # Over more steps, 16-bit state would amplify a different last bit.
        steps = 1 if dtype.itemsize == 2 else 7 if shapes is SHAPES else 2
        ours = trained(build, dtype, shapes, "kernel", steps)
        tolerance = {"rtol": max(1e-5, torch.finfo(dtype).eps), "atol": 1e-5}
        if number < len(table):
            via = dtype if dtype.itemsize == 2 else None
            params = make_params(shapes, dtype=torch.float32 if via else dtype, via=via)
            expected = train(table[number][0].reference(params), steps, via=via)
            assert_same(ours, expected, **tolerance, check_dtype=not via)
        else:  # Only we have these features, and other tests pin the tensor back end's results.
            expected = trained(build, dtype, shapes, "tensor", steps)
            assert_same(ours, expected, **tolerance, equal_nan=True)
    for name in ("NAdam", "Adafactor"):
        results = []
        for backend in ("kernel", "tensor"):
            optimizer = trained(
                cases.Case(name, cases.GUARDS).ours, DTYPES[0], [(5, 3)] * 3, backend, 1
            )
            results.append(train(optimizer, 2, start=1, missing=lambda step: [step]))
        assert_same(*results, atol=1e-5)
    return len(runs)


def on_trial(build, shapes=SHAPES):
    """The back ends and the warnings of two optimizers, whose results must be right either way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="triton")  # NumPy divides by masked zeros.
        both = [train(build(make_params(shapes), fused=True), 2) for _ in range(2)]
    for optimizer in both:
        assert_same(optimizer, train(build(make_params(shapes), foreach=False), 2), atol=1e-5)
    return backends_of(both[0]) | backends_of(both[1]), [str(x.message) for x in caught]


def trials():
    """The interpreter stands in for a GPU, and planted faults for those of a real one."""
    launch, sizes = triton_kernel.Launcher.__call__, []

    def noting(launcher, grads, table):
        sizes.append(tuple(launcher._shape))
        return launch(launcher, grads, table)

    random_state = torch.get_rng_state()
    with mock.patch.object(triton_kernel.Launcher, "__call__", noting):
        fresh = xla_optim.Lion(make_params(SHAPES), fused=True, capturable=True)
        give_grads(params_of(fresh), 0)
        try:
            captured(fresh)
        except RuntimeError as error:
            assert "Take one ordinary" in str(error)
        assert sizes == []
        assert on_trial(xla_optim.Adafactor, [(200, 77)]) == ({"kernel"}, [])
    assert sizes == [(72, 77)] * 2 + [(200, 77)] * 4  # One trial, first, on a smaller sample.
    assert torch.equal(random_state, torch.get_rng_state())

    faults = (
        ("NAdam", Op.MUL, "{0} * {1} * 1.01", "differs from foreach's"),
        ("RMSprop", Op.MUL, "{0} * * {1}", "SyntaxError"),
        ("Adamax", Op.MUL, "tl.missing({0}, {1})", "missing"),
    )
    for name, op, spelling, cause in faults:
        kernel_trial._problems.clear()
        with mock.patch.dict(triton_source.SPELLING, {op: spelling}):
            backends, messages = on_trial(getattr(xla_optim, name))
            assert backends == {"foreach"}
            assert len(messages) == 1 and cause in messages[0], messages
    with mock.patch.object(triton_kernel.Launcher, "__call__", side_effect=RuntimeError("launch")):
        assert on_trial(xla_optim.Adadelta) == ({"foreach"}, [])  # The process has been warned.
    return len(faults) + 1


class CompilingDriver:
    """In place of each launch, it compiles the kernel for the launch's own arguments."""

    def __init__(self, architecture):
        self.architecture, self.ptx = architecture, {}
        triton.runtime.JITFunction.run = lambda kernel, *args, **_: self.compile(kernel, args)

    def compile(self, kernel, args):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        is_old = triton.__version__.startswith("3.1.")
        types, constants = {}, {}
        for param, arg in zip(kernel.params, args, strict=True):
            key = param.num if is_old else param.name
            if param.is_constexpr:
                constants[key] = arg
                types |= {} if is_old else {key: "constexpr"}
            elif isinstance(arg, torch.Tensor):
                types[key] = f"*{'fp' if arg.is_floating_point() else 'i'}{8 * arg.itemsize}"
            else:
                types[key] = "i64"
        key = (kernel.src, str(types), str(constants))
        if key not in self.ptx:
            target = GPUTarget("cuda", self.architecture, 32)
            built = triton.compile(ASTSource(kernel, types, constants), target=target)
            assert built.asm["cubin"]
            self.ptx[key] = built.asm["ptx"]
        self.last = self.ptx[key]


def compile_for(architecture):
    driver = CompilingDriver(architecture)
    kernel_trial.confirm = lambda *_: None  # Nothing is launched, so no kernel could pass.
    table = [(case, torch.float32) for case in cases.ONE_EACH if case in FUSED]
    for run in runs_of(table + cases.FEATURES, [(40, 72)]):
        trained(*run, "kernel", 1)

    def update_of(dtype, **options):
        trained(cases.Case("AdamW", options).ours, dtype, SHAPES, "kernel", 1)
        return driver.last

    for dtype in (torch.float32, torch.bfloat16):
        ptx = update_of(dtype)
        # A gradient, a weight and two moments, of which a thread has 8 elements each.
        vectors = 8 * dtype.itemsize // 16
        assert len(re.findall(r"ld\.global\.v4\.b32", ptx)) == 4 * vectors
        assert len(re.findall(r"st\.global\.v4\.b32", ptx)) == 3 * vectors
    divisions = len(re.findall(r"\b(?:div|rcp)\.", ptx))
    for dtype in DTYPES[2:]:
        for rounding in ("kahan", "stochastic"):
            ptx = update_of(dtype, rounding=rounding)
            assert len(re.findall(r"\b(?:div|rcp)\.", ptx)) == divisions
            assert "ld.global.v4.b32" in ptx
    for (source, *_), ptx in driver.ptx.items():
        if not re.search(r"\b(exp|log|power|expm1)\(", source):
            assert not (flushing := re.findall(r"\S+\.ftz\S*", ptx)), f"{flushing} in {source}"
    assert any("div.rn.f32" in ptx and "sqrt.rn.f32" in ptx for ptx in driver.ptx.values())
    return len(driver.ptx)


if __name__ == "__main__":
    kernel.LAUNCHERS["cpu"] = triton_kernel
    job = {"interpret": interpret, "trials": trials}.get(sys.argv[1])
    print(job() if job else compile_for(int(sys.argv[1])))
