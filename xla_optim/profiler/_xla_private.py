"""The private parts of torch_xla that the profiler relies on."""

from typing import Any

import torch

# Names in `bindings()`. torch_xla looks them up on every call, so a wrapper sees all callers.
STEP_MARKER = "_xla_step_marker"
WAIT_FOR_DEVICE = "_xla_wait_device_ops"
BULK_READ = "_xla_get_cpu_tensors"

# The function through which `torch_xla.launch` and `xmp.spawn` start their processes.
LAUNCHER_MODULE = "torch_xla._internal.pjrt"
LAUNCHER = "run_multiprocess"


def bindings() -> Any:
    import torch_xla

    return torch_xla._XLAC


def pending_graph_hash(tensor: torch.Tensor) -> bytes | None:
    """Identify the graph that would compute `tensor`; None if it is already computed."""
    xlac = bindings()
    # Hashing a computed tensor would change which buffer the next execution may reuse.
    if not xlac._check_tensor_need_materialization([tensor])[0]:
        return None
    return bytes(xlac._get_graph_hash([tensor]))
