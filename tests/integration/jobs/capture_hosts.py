"""One of two hosts, with two devices. It writes its step's program, for the test to compare."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch_xla
from capture.runs import Job, Mixed, Net, assert_equal, both, compare, run_checks, start, traced
from torch import nn

import xla_optim

from support.training import sync

HOST = int(sys.argv[1])


def write_the_program():
    model = Net(norm=nn.BatchNorm1d)
    # The second host's tensors get their ids and addresses in the opposite order.
    for module in [*model.layers, *model.norms, model.head][:: -1 if HOST else 1]:
        module.to("xla")
        sync()
    start()
    job = Job(xla_optim.capture, build=lambda: model).run(3)
    with traced() as ops:
        loss = job.call(job.batch(), update=False)["loss"]
    assert ops.products == 0
    # Not the update: it follows the order of ids, as the outputs of any sync do.
    tensors = [loss, *model.buffers(), *(param.grad for param in model.parameters())]
    Path(f"{HOST}.hlo").write_text(torch_xla._XLAC._get_xla_tensors_hlo(tensors))
    sync()


def a_device_that_is_not_the_default():
    def script(job):
        torch_xla._XLAC._xla_set_rng_seed(0, "xla:1")
        for _ in range(4):
            with traced() as job.traced:
                loss = job.call(job.batch())["loss"]
            # `sync` launches only what is on the default device.
            torch_xla._XLAC._xla_step_marker("xla:1", [], wait=False)
            assert loss.device == torch.device("xla:1")
            job.losses.append(loss.item())

    assert torch_xla.device() == torch.device("xla:0")
    for part in ("model", "step"):
        compare(script, part, device="xla:1")


def two_replicas_as_threads():
    def replica(job, barrier):
        torch_xla._XLAC._xla_set_default_device(job.device)
        torch_xla.manual_seed(7, job.device)
        for _ in range(8):
            barrier.wait(60)
            job.run(1)
        return job.outcome()

    def program(wrap, part):
        jobs, barrier = [Job(wrap, part, device=f"xla:{i}") for i in range(2)], threading.Barrier(2)
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(replica, jobs, [barrier] * 2, timeout=120))
        # The counters belong to the process, and the last step of both is warm.
        products.append(max(job.traced.products for job in jobs))
        return outcomes

    for part in ("model", "step"):
        products = []
        actual, expected, nodes = both(lambda wrap, part=part: program(wrap, part))
        assert_equal(actual, expected)
        assert nodes == 2 * 2 * 8, nodes
        assert products[1] == 0 < products[0], products


def without_aliasing():
    def script(job):
        calls = []
        job.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        job.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        job.run(14)
        assert calls == ["before", "after"] * 14

    for part in ("model", "step"):
        compare(script, part)


def autocast_without_excess_precision():
    compare(lambda job: job.run(4), kind=Mixed)


OTHERS = [
    [a_device_that_is_not_the_default, two_replicas_as_threads],
    [without_aliasing, autocast_without_excess_precision],
]
run_checks(write_the_program, *OTHERS[HOST])
