"""Run as a program, because Triton decides at import whether it interprets."""

import sys

import torch
import triton

from xla_optim import ops
from xla_optim.backends.fused import kernel, triton_kernel

from support import cases
from support.rules import elementwise_mix, optimizer_for
from support.training import assert_same, backends_of, make_params, train

SHAPES = [(5, 3), (0,), (1100,), ()]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FEATURES = [
    (cases.Case("AdamW", {"master_weights": True, "max_grad_norm": 1.0}), torch.float16),
    (cases.Case("AdamW", {"rounding": "kahan", "skip_nonfinite": True}), torch.bfloat16),
    (cases.Case("Lion", {"rounding": "stochastic", "capturable": True}), torch.bfloat16),
    (cases.Case("RAdam", {"capturable": True}), torch.float64),
]


def every_primitive():
    kind = optimizer_for(lambda p, g, state, hyper: (elementwise_mix(ops, p, g, hyper.lr), {}))
    return [(kind, dtype) for dtype in DTYPES[:2]]


def interpret():
    import os

    kernel.LAUNCHERS["cpu"] = triton_kernel.Launcher
    runs = [(case, dtype) for case in cases.ALL if case.elementwise for dtype in DTYPES] + FEATURES
    runs = [(case.ours, dtype) for case, dtype in runs] + every_primitive()
    for build, dtype in runs:
        results = []
        for backend in ("kernel", "tensor"):
            os.environ["XLA_OPTIM_BACKEND"] = backend
            # Over more steps, 16-bit state would amplify a different last bit.
            results.append(
                train(build(make_params(SHAPES, dtype=dtype)), 7 if dtype.itemsize > 2 else 1)
            )
            assert backends_of(results[-1]) == {backend}
        assert_same(*results, rtol=max(1e-5, torch.finfo(dtype).eps), atol=1e-5, equal_nan=True)
    return len(runs)


def compile_for(architecture):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(function, types, constants):
        signature = dict(zip(function.arg_names, types, strict=True))
        source = ASTSource(function, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]

    runs = [(case, torch.float32) for case in cases.ONE_EACH if case.elementwise] + FEATURES
    runs = [(case.ours, dtype) for case, dtype in runs] + every_primitive()
    for make, dtype in runs:
        optimizer = train(make(make_params([(2,)], dtype=dtype), foreach=True), 1)
        function = triton_kernel.load(optimizer._xla_optim_stepper.plan.batches[0].program.expanded)
        table = "*fp64" if dtype is torch.float64 else "*fp32"
        build(
            function, ["*i32", "*i64", "*i64", table, "constexpr"], {"BLOCK": triton_kernel.BLOCK}
        )
    build(
        triton_kernel.address_writer(), ["*i64", *["i64"] * triton_kernel.ADDRESSES_PER_LAUNCH], {}
    )
    return len(runs)


if __name__ == "__main__":
    print(interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[1])))
