"""Keeps torch_xla's TPU discovery from querying a cloud metadata server.

`python -m support.offline script.py` runs a script under the guard.
"""

import importlib.util
import os
import runpy
import sys


def forbid_metadata_queries():
    if importlib.util.find_spec("torch_xla") is None:
        return
    from torch_xla._internal import tpu

    def refuse(key):
        raise RuntimeError(f"a test asked the metadata server for {key}")

    tpu._get_metadata = refuse


if __name__ == "__main__":
    forbid_metadata_queries()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))  # As Python does for a script.
    runpy.run_path(sys.argv[0], run_name="__main__")
