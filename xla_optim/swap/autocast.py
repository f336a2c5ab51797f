"""Gives XLA's autocast the rule for attention that CUDA's has.

Without it, float32 rotary embeddings leave queries and keys wider than values, and the op raises.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from xla_optim import patches

_NAME, _KEY = "scaled_dot_product_attention", "AutocastXLA"


@functools.cache  # The rule lasts as long as the result.
def mend_attention() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl(_NAME, _attend, _KEY)
    patches.applied.add(patches.Patch.AUTOCAST_ATTENTION)
    return library


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any) -> Any:
    if not query.dtype == key.dtype == value.dtype:  # What worked without us stays as it was.
        dtype = torch.get_autocast_dtype("xla")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return getattr(torch.ops.aten, _NAME).default.decompose(query, key, value, *rest, **keywords)
