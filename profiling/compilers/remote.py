"""The compilers' own environments, which must not hold torch_xla, and a process in each."""

import atexit
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The versions that torch_xla 2.9 pairs with.
JAX = ["jax==0.7.1", "jaxlib==0.7.1"]
PACKAGES = {
    "tpu": [*JAX, "libtpu==0.0.21", "requests"],
    "gpu": [*JAX, "jax-cuda12-plugin==0.7.1", "jax-cuda12-pjrt==0.7.1", "nvidia-cuda-nvcc-cu12"],
}


def compile_for(chip, hlo):
    """The compiler's figures, and the optimized program as `text`."""
    worker = _worker("gpu" if chip == "a100" else "tpu")
    print(json.dumps([chip, hlo]), file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise RuntimeError(f"The compiler for {chip} failed: see its message above")
    return json.loads(reply)


def install(kind):
    subprocess.run([ROOT / ".ci" / "env", kind, *PACKAGES[kind]], check=True, stdout=sys.stderr)


@functools.cache
def _worker(kind):
    install(kind)
    command = [ROOT / f".venv-{kind}/bin/python", "-I", Path(__file__).with_name("worker.py"), kind]
    # Where that is allowed, with no network at all.
    if (
        shutil.which("unshare")
        and subprocess.call(["unshare", "-n", "true"], stderr=subprocess.DEVNULL) == 0
    ):
        command = ["unshare", "-n", *command]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.communicate)
    return worker
