"""`muon_with_adamw`: decides which of a model's parameters are its hidden matrices."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import nn

from xla_optim.combination import combine
from xla_optim.optimizer import Optimizer
from xla_optim.optimizers._common import Scalar
from xla_optim.optimizers.adam import AdamW
from xla_optim.optimizers.muon import Muon

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD = re.compile(r"(\w+_)?(heads?|pred)|head_dist|classifier|score|qa_outputs|cls")
_HEAD_AT_THE_TOP = ("fc", "out", "output")
_EMBEDDING = re.compile(r"(^|\.)(\w+_)?embed(ding)?s?(_\w+)?\.|(^|\.)(gate|router)\.")
_GETTERS = ("get_output_embeddings", "get_classifier")  # transformers' and timm's.


def muon_with_adamw(
    model: nn.Module,
    lr: Scalar = 1e-3,
    *,
    weight_decay: float = 0.01,
    overrides: Mapping[str, Literal["muon", "adamw"]] | None = None,
    kind: type[Optimizer] = Muon,
    muon: Mapping[str, Any] | None = None,
    adamw: Mapping[str, Any] | None = None,
    **options: Any,
) -> Optimizer:
    """The `combine` of Muon for the hidden matrices, and AdamW for all other trained parameters.

    Those are the embeddings, heads, routers, norms and biases. Its `repr` shows the split.

    Args:
        model: Its parameters must be on their device, and sharded, already.
        lr, weight_decay: AdamW's. Muon's update is scaled so that they suit it too.
        overrides: Maps patterns for parameters' names, such as `"*.router.*"`, to `"muon"` or
            `"adamw"`. The last pattern that matches wins.
        kind: `xla_optim.Muon` or `xla_optim.NorMuon`.
        muon, adamw: Keywords for one of the two, such as `{"ns_coefficients": "polar_express"}`.
        **options: Keywords for both, such as `max_grad_norm` or `state_bits`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_with_adamw needs the model itself, not a {type(model).__name__}")
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    hidden = _hidden_matrices(model)
    views = {name: hidden[id(param)] for name, param in trained.items() if id(param) in hidden}
    for pattern, choice in (overrides or {}).items():
        if (choice := str(choice).strip().lower()) not in ("muon", "adamw"):  # type: ignore[assignment]
            raise ValueError(f'overrides[{pattern!r}] must be "muon" or "adamw", not {choice!r}')
        if not (names := fnmatch.filter(trained, pattern)):
            example = next(iter(trained), None)
            raise ValueError(f"No trained parameter's name matches {pattern!r}. One is {example!r}")
        for name in names:
            if choice == "adamw":
                views.pop(name, None)
            elif trained[name].ndim > 1:
                views.setdefault(
                    name, _view_of(model.get_submodule(name.rpartition(".")[0]), trained[name])
                )
            elif all(trained[other].ndim < 2 for other in names):
                raise ValueError(f"{pattern!r} matches no matrix, so Muon cannot take it")
    if not views:
        raise ValueError("The model has no hidden matrix to train. Use AdamW, or pass overrides.")
    groups = [
        {"params": [(x, trained[x]) for x in trained if views.get(x, "") == view]}
        | ({"as_matrices": view} if view else {})
        for view in (None, "flatten", "stack")
        if view in views.values()
    ]
    shared = {"lr": lr, "weight_decay": weight_decay, **options}
    scaling = {"adjust_lr_fn": "match_rms_adamw"} if issubclass(kind, Muon) else {}
    construct: Callable[..., Optimizer] = kind
    members = [construct(groups, **shared | scaling | dict(muon or {}))]
    if others := [(name, param) for name, param in trained.items() if name not in views]:
        members.append(AdamW(others, **shared | dict(adamw or {})))
    return combine(*members)


def _hidden_matrices(model: nn.Module) -> dict[int, str | None]:
    """By id, each with its `as_matrices`. It lists only what is known to act as a linear map."""
    found = {}
    outer = {id(param) for module in _outer_layers(model) for param in module.parameters()}
    for path, module in model.named_modules():
        for name, param in module.named_parameters(path, recurse=False):
            is_map = _is_linear_map(module) or (
                param.ndim == 3 and "expert" in f"{name} {type(module).__name__}".lower()
            )
            if is_map and param.ndim > 1 and "bias" not in name and not _EMBEDDING.search(name):
                sides = param.shape[:2] if isinstance(module, _CONVOLUTIONS) else param.shape[-2:]
                if id(param) not in outer and min(sides) > 1:
                    found[id(param)] = _view_of(module, param)
    return found


def _is_linear_map(module: nn.Module | None) -> bool:
    kinds = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)
    return isinstance(module, kinds) or type(module).__name__ == "Conv1D"  # GPT-2's linear layer.


def _view_of(module: nn.Module, param: nn.Parameter) -> str | None:
    return None if param.ndim == 2 else "flatten" if isinstance(module, _CONVOLUTIONS) else "stack"


def _outer_layers(model: nn.Module) -> list[nn.Module]:
    """The embeddings and the heads."""
    named = dict(model.named_modules())
    # A name inside a numbered block, such as an attention head's, is no output's.
    heads = [
        x
        for path, x in named.items()
        if _HEAD.fullmatch(path.rpartition(".")[2]) and not re.search(r"(^|\.)\d+\.", path)
    ]
    heads += [named[path] for path in _HEAD_AT_THE_TOP if _is_linear_map(named.get(path))]
    known = [path for path, x in named.items() if any(hasattr(type(x), y) for y in _GETTERS)]
    for module, getter in itertools.product(map(named.get, known), _GETTERS):
        answer = getattr(module, getter)() if hasattr(type(module), getter) else None
        heads += [x for x in (answer if isinstance(answer, tuple) else [answer]) if x is not None]
    # With no head in sight it is the last layer, unless that belongs to a body that has none.
    layers = [path for path, module in named.items() if _is_linear_map(module)]
    if layers and not any(list(x.parameters()) for x in heads):
        is_in_a_body = any(not path or layers[-1].startswith(f"{path}.") for path in known)
        if not is_in_a_body and not _is_repeated(layers[-1], {x: named[x] for x in layers}):
            heads.append(named[layers[-1]])
    return heads + [x for x in named.values() if isinstance(x, nn.Embedding | nn.EmbeddingBag)]


def _is_repeated(path: str, layers: Mapping[str, nn.Module]) -> bool:
    """Whether another numbered block has a layer of the same name and shapes."""

    def form(name: str) -> tuple[object, ...]:
        return re.sub(r"\d+\.", "", name), *(x.shape for x in layers[name].parameters())

    return list(map(form, layers)).count(form(path)) > 1
