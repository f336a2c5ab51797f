"""The compilers' own environments, which must not hold torch_xla, and a process in each."""

import atexit
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_for(chip, hlo):
    """The compiler's figures, and the optimized program as `text`."""
    worker = _worker("gpu" if chip == "a100" else "tpu")
    print(json.dumps([chip, hlo]), file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise RuntimeError(f"The compiler for {chip} failed: see its message above")
    return json.loads(reply)


@functools.cache
def _worker(kind):
    python = ROOT / f".venv-{kind}/bin/python"
    if not python.exists():
        sys.exit(f"First prepare the compiler: .ci/env {kind} -r profiling/compilers/{kind}.txt")
    command = [python, "-I", Path(__file__).with_name("worker.py"), kind]
    # Where that is allowed, with no network at all.
    if (
        shutil.which("unshare")
        and subprocess.call(["unshare", "-n", "true"], stderr=subprocess.DEVNULL) == 0
    ):
        command = ["unshare", "-n", *command]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.communicate)
    return worker
