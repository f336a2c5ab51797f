"""Compiles a pending graph on its own, and launches it again with other inputs."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xla_optim.compat import spmd, xla_runtime
from xla_optim.compat.xla_runtime import bindings, current
from xla_optim.compat.xla_writes import without_wrappers

_KEPT_IDS = 2**17
_first_ids: dict[int, int] = {}


def tensors_made() -> int:
    """Changes whenever an op is recorded."""
    return bindings()._xla_counter_value("CreateXlaTensor") or 0


def inputs_of(outputs: list[Tensor]) -> list[tuple[int | None, Tensor]]:
    """The graph's inputs in order, each with its tensor's id. The random seed's is None."""
    ids, tensors = bindings()._get_tensors_xla_device_data_node(current(outputs))
    seed = bindings()._get_seed_info_id()
    if spmd.is_on():
        # There, asking labels each buffer with the id of the tensor that it returns.
        ids = [_first_ids.pop(x, x) for x in ids]
        _first_ids.update(zip(map(xla_runtime.tensor_id, tensors), ids, strict=True))
        for oldest in list(_first_ids)[:-_KEPT_IDS]:
            del _first_ids[oldest]
    return [(None if x == seed else x, tensor) for x, tensor in zip(ids, tensors, strict=True)]


def through_an_op(tensor: Tensor) -> Tensor:
    plain = tensor.detach()
    return plain.logical_not().logical_not() if plain.dtype is torch.bool else plain.neg().neg()


def buffers(tensors: list[Tensor]) -> list[int]:
    """Of computed tensors. torch_xla keeps one buffer for all uploaded scalars of equal value."""
    return list(bindings()._get_tensors_handle(current(tensors)))


def give_own_buffer(tensor: Tensor) -> None:
    """From its next sync on. An in-place op would donate the buffer that others still use."""
    with torch.inference_mode(tensor.is_inference()):
        torch._functionalize_replace(tensor, xla_runtime.unwrap(through_an_op(tensor)))
        torch._functionalize_commit_update(tensor)


def wait_for_launches() -> None:
    """Until then, the results of a launch have no buffers to ask about."""
    bindings()._xla_wait_device_ops([])


def graph_hash(outputs: Sequence[Tensor], donated: Sequence[Tensor], *, and_compile: bool) -> bytes:
    with _donating(donated):
        found = bytes(bindings()._get_graph_hash(list(outputs)))
        if and_compile:
            with xla_runtime.own_programs():
                bindings()._xla_warm_up_cache(list(outputs), [])
    return found


@contextlib.contextmanager
def _donating(tensors: Sequence[Tensor]) -> Iterator[None]:
    # torch_xla 2.7 renamed the switch.
    verb = (
        "enable"
        if hasattr(bindings(), "_xla_get_enable_alias_with_buffer_donor_config")
        else "should"
    )
    read, write = (
        getattr(bindings(), f"_xla_{x}_{verb}_alias_with_buffer_donor_config")
        for x in ("get", "set")
    )
    before = read()
    try:
        write(True)
        for tensor in tensors:
            bindings()._set_buffer_donation(tensor, True)
        yield
    finally:
        for tensor in tensors:
            # With its label gone, the traced call's own sync would not donate it.
            bindings()._set_buffer_donation(tensor, spmd.is_on() and tensor.ndim > 0)
        write(before)


def launch(graph: bytes, inputs: list[Tensor]) -> list[Tensor] | None:
    """Bare results, or None with nothing changed if the graph has been evicted or does not fit."""
    try:
        with without_wrappers():
            return list(bindings()._run_cached_graph(graph, current(inputs)))
    except RuntimeError as error:
        if "Failed to get computation by hash" in str(error) or "pending ir" in str(error):
            return None
        raise


def begin_step(device: torch.device) -> None:
    """Launches whatever is pending. The seed moves on, as at a sync, only if it has been used."""
    running = running_seed(device)
    is_unused = base_seed(device) == running
    xla_runtime.sync(device)
    if is_unused:
        bindings()._xla_set_rng_seed(running, str(device))


def end_step(device: torch.device, seed: int) -> None:
    """Launches, and leaves moving the seed on to the next sync, the program's own or ours."""
    xla_runtime.sync(device)
    bindings()._xla_set_rng_seed(seed, str(device))
    use_seed(device)


def running_seed(device: torch.device) -> int:
    return int(bindings()._xla_get_rng_seed(str(device)))


def base_seed(device: torch.device) -> int:
    """Asking rewinds the running seed to it."""
    seed_tensor(device)
    return running_seed(device)


def seed_tensor(device: torch.device) -> Tensor:
    tensor: Tensor = bindings()._get_base_seed_as_tensor(str(device))
    return tensor


def use_seed(device: torch.device) -> None:
    with without_wrappers():
        torch.empty(1, device=device).uniform_()


def shardings(tensors: list[Tensor]) -> list[str]:
    return list(bindings()._get_xla_sharding_specs(tensors))
