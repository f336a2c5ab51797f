"""Steps in a forked child, and prints the shared count that the parent sees on each back end."""

import json
import multiprocessing
import os

import torch

import xla_optim

from support import places


def count_after_fork(backend):
    os.environ["XLA_OPTIM_BACKEND"] = backend
    (param,) = places.Place(backend).zeros(1)
    optimizer = xla_optim.Adam([param])
    state = {"step": torch.zeros(()), "exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4)}
    count = state["step"]
    for tensor in state.values():
        tensor.share_memory_()
    optimizer.state[param] = state
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=places.run, args=(optimizer, 3), daemon=True)
    child.start()
    child.join(timeout=120)
    assert child.exitcode == 0
    return count.item()


if __name__ == "__main__":
    print(json.dumps({backend: count_after_fork(backend) for backend in places.CPU}))
