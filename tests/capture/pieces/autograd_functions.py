"""Custom autograd Functions: pure ones, which are recorded, and others."""

import math

import torch
from capture.pieces.registry import Piece, assigning, piece, storing
from torch.autograd import Function

from xla_optim.capturing.obstacles import Reason

impure = piece(reason=Reason.IMPURE_FUNCTION)


def function(forward, backward, **others):
    parts = {"forward": forward, "backward": backward, **others}
    return type("Custom", (Function,), {name: staticmethod(x) for name, x in parts.items()})


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Swish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid() / math.pi

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid().to(torch.float32) * (1 + x)


@piece
def gradient_reversal():
    box = [1.0]
    return Piece(lambda h: Reversal.apply(h, box[0]), storing(box, 0, 0.5, 2.0))


@piece
def straight_through_rounding():
    rounding = function(lambda ctx, x: x.round(), lambda ctx, grad: grad)
    changes = [
        *assigning(rounding, "backward", staticmethod(lambda ctx, grad: 2 * grad)),
        *assigning(rounding, "forward", staticmethod(lambda ctx, x: x)),
    ]
    return Piece(lambda h: rounding.apply(3 * h), changes)


@piece
def a_function_that_saves_after_dropout():
    box = [Swish.apply]
    other = function(lambda ctx, x: x + 1, lambda ctx, grad: -grad).apply
    return Piece(lambda h: box[0](torch.dropout(h, 0.5, True)), storing(box, 0, other))


@piece
def a_function_with_two_results_and_a_setup():
    def setup(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[1], outputs[0])

    def backward(ctx, first, second):
        weight, result = ctx.saved_tensors
        return first * weight + second, (first * result).sum(0) if ctx.needs_input_grad[1] else None

    pair = function(lambda x, weight: (x * weight, x + 1), backward, setup_context=setup)
    weight, box = torch.nn.Parameter(torch.rand(4).to("xla")), [0]
    changes = [*storing(box, 0, 1), lambda: weight.requires_grad_(False)]
    return Piece(lambda h: pair.apply(h, weight)[box[0]], changes, lambda: weight.grad)


@piece
def a_function_without_a_gradient():
    box = [2.0]
    return Piece(lambda h: h + Reversal.apply(h.detach(), box[0]), storing(box, 0, 3.0))


@impure
def a_function_that_counts():
    calls = []
    counting = function(lambda ctx, x: x * 2, lambda ctx, grad: calls.append(1) or grad)
    return Piece(lambda h: counting.apply(h), [calls.clear], lambda: len(calls))


@impure
def a_function_that_reads_its_class():
    scaling = function(lambda ctx, x: x * 1, lambda ctx, grad: grad * scaling.strength)
    scaling.strength = 1.0

    def use(h):
        h = scaling.apply(h)
        scaling.strength += 1  # Between the two passes.
        return h

    return Piece(use, assigning(scaling, "strength", 5.0))


@impure
def a_function_that_closes_over_a_tensor():
    scale = torch.rand(4).to("xla")
    scaling = function(lambda ctx, x: x * scale, lambda ctx, grad: grad * scale)
    return Piece(lambda h: scaling.apply(h), [lambda: scale.add_(1)])


@impure
def a_function_that_keeps_a_random_mask():
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x) > 0.5
        return x * ctx.mask

    masking = function(forward, lambda ctx, grad: grad * ctx.mask)
    return Piece(lambda h: masking.apply(h), [])


@impure
def a_function_that_draws_on_the_host():
    noisy = function(lambda ctx, x: x + torch.rand(4).to(x.device), lambda ctx, grad: grad)
    return Piece(lambda h: noisy.apply(h), [])


@impure
def a_function_that_works_in_place():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    doubling = function(forward, lambda ctx, grad: 3 * grad)
    return Piece(lambda h: doubling.apply(h + 1), [])


@piece(reason=Reason.RANDOM_GRADIENT)
def a_function_with_a_noisy_gradient():
    noisy = function(lambda ctx, x: x + 1, lambda ctx, grad: grad * torch.rand_like(grad))
    return Piece(lambda h: noisy.apply(h), [])


@impure
def a_function_whose_backward_changes_its_context():
    def forward(ctx, x):
        ctx.passes = 0
        return x + 1

    def backward(ctx, grad):
        ctx.passes += 1
        return grad * ctx.passes

    counting = function(forward, backward)
    return Piece(lambda h: counting.apply(h), [])
