"""Runs in an environment with jax and one compiler. Answers each line of JSON with the figures."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

TPU_TOPOLOGIES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}
A100 = {
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 163 * 1024,
    "shared_memory_per_core": 164 * 1024,
    "l2_cache_size": 40 * 2**20,
    "device_memory_size": 85 * 10**9,
    "memory_bandwidth": 2039 * 10**9,
}


def configure(dumps):
    """Before jax is imported. Without these, libtpu asks a cloud metadata server."""
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        JAX_PLATFORMS="cpu",
        JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
        XLA_FLAGS="",
    )
    if sys.argv[1] == "gpu":
        flags = ["gpu_autotune_level=0", "gpu_enable_command_buffer=", f"dump_to={dumps}"]
        os.environ["XLA_FLAGS"] = " ".join(f"--xla_{x}" for x in [*flags, "dump_hlo_as_text"])


def device_for(chip):
    import jax
    from jax.experimental.topologies import get_topology_desc

    if chip in TPU_TOPOLOGIES:
        return get_topology_desc(TPU_TOPOLOGIES[chip], "tpu").devices[0]
    jax.devices()  # Loads the plugin.
    fields = " ".join(f"{name}: {value}" for name, value in A100.items())
    description = (
        'platform_name: "CUDA" device_description_str: "A100" dnn_version_info { major: 9 } '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 8 }} {fields} }}"
    )
    return get_topology_desc(chip, "cuda", target_config=description, topology="1x1x1").devices[0]


def to_stablehlo(hlo):
    """With the donors marked again, which the conversion forgets."""
    from jax._src.lib import _jax, xla_client

    proto = _jax.hlo_module_from_text(hlo).as_serialized_hlo_module_proto()
    text = xla_client._xla.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
    header = hlo.partition("entry_computation_layout")[0]
    before, main, after = re.split(r"(func\.func (?:public )?@main.*)", text, maxsplit=1)
    for donor in re.findall(r"\((\d+), \{\}\)", header):
        main = re.sub(rf"%arg{donor}: tensor<[^>]*>", r"\g<0> {jax.buffer_donor = true}", main)
    return before + main + after


def compile_for(device, hlo, dumps):
    import numpy as np
    from jax._src.compiler import get_compile_options
    from jax._src.lib import _jax

    module = to_stablehlo(hlo).encode()
    options = get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
    start = time.process_time()
    executable = device.client.compile(module, _jax.DeviceList((device,)), options)
    figures = {"seconds": time.process_time() - start}
    if device.platform == "tpu":
        text = executable.hlo_modules()[0].to_string()
        entry = text.partition("\nENTRY")[2]
        cycles = re.findall(r'"estimated_cycles":"(\d+)"', entry)
        return figures | {"cycles": sum(map(int, cycles)), "text": text}
    files = {path.name: path.read_text() for path in dumps.iterdir() if path.suffix == ".txt"}
    for path in dumps.iterdir():
        path.unlink()
    thunks, text, buffers = (
        next(content for name, content in files.items() if name.endswith(ending))
        for ending in ("thunk_sequence.txt", "gpu_after_optimizations.txt", "buffer-assignment.txt")
    )
    launches = thunks.count("kKernel") + thunks.count("kCopy")
    return figures | {"launches": launches, "text": text, "buffers": buffers}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        configure(folder)
        replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # The compilers print too.
        for line in sys.stdin:
            chip, hlo = json.loads(line)
            print(
                json.dumps(compile_for(device_for(chip), hlo, Path(folder))),
                file=replies,
                flush=True,
            )
