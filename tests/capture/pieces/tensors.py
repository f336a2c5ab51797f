"""Questions about tensors and torch's state, and each kind of op."""

import torch
from capture.pieces.containers import fold
from capture.pieces.registry import Piece, piece, storing
from torch import nn
from torch.nn.modules.utils import _pair, _single, _triple

is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def on_device(*shape, dtype=torch.float32):
    return (3 * torch.rand(shape)).to(dtype).to("xla")


def other_tensors():
    return [on_device(3, 2), on_device(2, 2, 1), on_device(2, 3, dtype=torch.int32)]


@piece
def a_result_that_is_given_a_gradient():
    return Piece(lambda h: h.requires_grad_(True) * 2, [])


@piece
def a_scope():
    import torch_xla.debug.profiler as xp

    names = ["first"]

    def use(h):
        with xp.Trace(names[0]):
            return h * len(names[0])

    return Piece(use, storing(names, 0, "second"))


@piece
def questions_about_a_tensor():
    box = [on_device(2, 3)]

    def use(h):
        x = box[0]
        sizes = [*x.shape, x.size(0), x.ndim, x.dim(), x.ndimension(), x.numel(), x.nelement()]
        sizes += [len(x), x.element_size(), torch.numel(x), torch.Size(x.shape).numel()]
        tests = [x.is_floating_point(), x.is_complex(), x.requires_grad, x.dtype == torch.int32]
        tests += [x.is_cuda, x.is_sparse, x.is_nested, x.layout == torch.strided]
        tests += [x.device.type == "xla", x.__class__ is nn.Parameter, hasattr(x, "view")]
        tests += [torch.is_tensor(x), torch.is_floating_point(x), torch.is_complex(x)]
        tests += [torch.promote_types(x.dtype, torch.int64) == torch.int64]
        return fold(h, sizes + tests)

    return Piece(use, storing(box, 0, *other_tensors(), nn.Parameter(on_device(2, 3))))


@piece
def an_attribute_of_a_tensor():
    x = on_device(4)
    x.scale = 2.0
    return Piece(lambda h: h * x.scale + x, storing(vars(x), "scale", 3.0))


@piece
def questions_about_torch():
    box = [True, 2]

    def use(h):
        with torch.set_grad_enabled(box[0]), torch.autocast("xla", enabled=not box[0]):
            tests = [torch.is_grad_enabled(), torch.is_autocast_enabled("xla")]
            tests += [torch.get_autocast_dtype("xla") == torch.bfloat16]
        tests += [torch.get_default_dtype() == torch.float32, torch.cuda.is_available()]
        tests += [torch.jit.is_scripting(), torch.jit.is_tracing(), torch.onnx.is_in_onnx_export()]
        tests += [torch.fx._symbolic_trace.is_fx_tracing(), torch._C._get_tracing_state() is None]
        tests += [torch.are_deterministic_algorithms_enabled(), is_exporting()]
        overrides = torch.overrides
        tests += [overrides.has_torch_function((h,)), overrides.has_torch_function_unary(h)]
        tests += [overrides.has_torch_function_variadic(h, h)]
        torch._assert(box[1] > 0, "positive")
        sizes = [*_single(box[1]), *_pair(box[1]), *_triple(torch.jit.annotate(int, box[1]))]
        # These are true under capture alone, so only their agreement is used.
        asks = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
        return fold(h, [*tests, *sizes, asks[0]() == asks[1]() == torch._utils.is_compiling()])

    return Piece(use, [*storing(box, 0, False), *storing(box, 1, 3)])


@piece
def each_way_to_spell_an_op():
    box = [on_device(4, 4)]

    def use(h):
        h = torch.sin(h @ box[0].T) + nn.functional.gelu(-h) - abs(h.mT.mT).cos()
        h = torch.ops.aten.tanh(h) + torch.special.expit(h) + torch.linalg.vector_norm(h)
        return torch.einsum("ij,jk->ik", h, box[0]) + torch.arange(4, device=h.device)

    return Piece(use, [lambda: box[0].mul_(2), *storing(box, 0, on_device(4, 4))])


@piece
def conversions():
    box = [on_device(4)]

    def use(h):
        x = box[0]
        copies = [x.double(), x.half(), x.bfloat16(), x.long(), x.int(), x.bool(), x.byte()]
        copies += [x.type(torch.int32), x.new_tensor([1.0, 2.0, 3.0, 4.0])]
        return fold(h, [copy.float().floor() for copy in copies])

    return Piece(use, [lambda: box[0].add_(1), *storing(box, 0, on_device(2, 4))])


@piece
def comparisons():
    box = [0.5]

    def use(h):
        return h + (h == box[0]) - (h != box[0]).float() + (h > box[0]) + (h.__ne__(box[0]))

    return Piece(use, storing(box, 0, 0, 1.5))


@piece
def constants_that_are_made_on_the_host():
    box, kept = [2], {}

    def use(h):
        kept["steps"] = steps = torch.arange(4) * box[0]
        return h * torch.tensor(box[0]) + steps.to(h.device)

    return Piece(use, [lambda: kept["steps"].zero_(), *storing(box, 0, 3)], lambda: kept["steps"])


@piece
def writes_to_a_result():
    box = [0]

    def use(h):
        h = h * 2
        h[:, box[0]] = 1.0
        h.__getitem__(0).mul_(3)
        h += 1
        return h.relu_()

    return Piece(use, storing(box, 0, 2))


@piece
def a_write_that_brings_a_gradient():
    box = [True]

    def use(h):
        total = torch.zeros_like(h)
        total[0].add_(h[0] if box[0] else 1.0)
        return h + total * (2 if total.requires_grad else 3)

    return Piece(use, storing(box, 0, False))


@piece
def writes_to_a_buffer():
    total = on_device(2, 4)

    def use(h):
        with torch.no_grad():
            total[0].add_(h.mean(0))
        return h + total

    return Piece(use, [total.zero_], lambda: total)


@piece
def a_function_without_gradients():
    box = [2.0]

    @torch.no_grad()
    def scale(h):
        return h * box[0]

    return Piece(lambda h: h * scale(h), storing(box, 0, 3.0))


@piece
def random_numbers():
    box = [0.25]

    def use(h):
        return nn.functional.dropout(h, box[0]) + torch.rand_like(h)

    return Piece(use, storing(box, 0, 0.5, 0.0))


@piece
def ops_that_hide_what_they_save():
    weight, picture = (nn.Parameter(on_device(*shape)) for shape in [(4, 4), (1, 1, 4, 8)])

    def use(h):
        pooled = nn.functional.max_pool2d(picture, 2)[0, 0]
        return torch.einsum("ij,jk->ik", h, weight) * pooled

    return Piece(use, [lambda: weight.requires_grad_(False)], lambda: [weight.grad, picture.grad])
