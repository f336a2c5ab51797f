"""What models for TPUs have in them: scopes, `scan_layers`, logging and other small things."""

import copy
import logging
import re
import time
import types
import warnings
from unittest import mock

import pytest
import torch
from capture.runs import Net, assert_same_outcome, both, compare, our_warnings, traced
from torch import nn

import xla_optim
from xla_optim.capturing import payoff

from support.training import run_python

pytestmark = pytest.mark.xla
LOGGER = logging.getLogger(__name__)

SCOPED = """
import re, torch, torch_xla, xla_optim
import torch_xla.debug.profiler as xp

class Block(torch.nn.Module):
    @xp.trace_me("block")
    def forward(self, x):
        with xp.Trace("inner", step=1):
            x = x.tanh()
        return x.exp()

class Model(torch.nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x.log()

for wrap in (lambda x: x, lambda x: xla_optim.capture(x, strict=True)):
    model = wrap(Model(Block(), Block()))
    for _ in range(2):
        torch_xla.sync()
        hlo = torch_xla._XLAC._get_xla_tensors_hlo([model(torch.ones(2).to("xla"))])
    pattern = r' (tanh|exponential|log)\\(.*op_name="(.*?)".* source_line=(\\d+)'
    print(sorted(re.findall(pattern, hlo)), hlo.count(" call("), sep="|")
"""


def test_ops_keep_their_scopes_and_lines(tmp_path):
    (tmp_path / "scoped.py").write_text(SCOPED)
    output = run_python(tmp_path / "scoped.py", env={"XLA_HLO_DEBUG": "1", "XLA_IR_DEBUG": "1"})
    (usual, no_calls), (captured, calls) = (line.split("|") for line in output.splitlines())
    assert captured == usual and "block.2/inner.1/aten__tanh" in usual
    assert (no_calls, calls) == ("0", "1")


def test_a_break_inside_a_scope_leaves_the_scope_whole():
    import torch_xla.debug.profiler as xp

    class Reading(Net):
        def forward(self, x):
            with xp.Trace("outer"):
                x = self.layers[0](x)
                x.sum().item()
                return self.head(x.tanh())

    compare(lambda job: job.run(3), build=Reading, nodes=4, may_warn=True)  # A sync checks it.


class Settings:
    def __init__(self):
        self.gain, self.shifts, self.names = 2.0, [1.0], {"a": (1, None)}


def test_small_things_that_change_are_recorded():
    class Small(Net):
        def __init__(self):
            super().__init__()
            self.settings, self.scale = Settings(), torch.tensor(4.0)

        def forward(self, x):
            own = copy.deepcopy(self.settings)
            own.gain += own.shifts[0]
            x = self.layers[0](x) * copy.deepcopy(own).gain / self.scale.sqrt() + self.scale.to(
                x.device
            )
            noise = torch.rand(4, device="xla") + torch.ones(4, device=torch.device("xla"))
            return self.head(x.tanh() * noise + torch.zeros_like(x).to("xla"))

    def script(job):
        job.run(2).model.scale.fill_(16.0)
        job.run(2).model.settings.shifts[0] = -1.5
        job.run(2).model.scale = torch.tensor(9.0)
        assert job.run(2).model.settings.gain == 2.0
        job.model.settings.__dict__ = vars(job.model.settings) | {"gain": -1.0}
        job.run(2)

    compare(script, build=Small)


def test_each_upload_of_a_scalar_is_a_tensor_of_its_own():
    def program(wrap):
        scalar = torch.tensor(2.0)

        @wrap
        def call(x):
            first, second = scalar.to(x.device), scalar.to(x.device)
            first += 1
            return x.tanh() * scalar, first, second

        return [call(torch.ones(2).to("xla")) for _ in range(2)]

    actual, expected, nodes = both(program)
    assert_same_outcome(actual, expected)
    assert nodes == 2


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_warning_that_is_an_error_reaches_its_handler():
    def talk(x):
        try:
            warnings.warn("old", FutureWarning, stacklevel=1)
        except FutureWarning:
            return x.tanh()
        return x.exp()

    actual, expected, _ = both(lambda wrap: wrap(talk)(torch.ones(2).to("xla")), may_warn=True)
    assert_same_outcome(actual, expected)


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.shifts, lambda x: x.shifts.append(2)])
def test_a_copy_that_is_kept_is_a_new_one_on_each_call(keep):
    def program(wrap):
        settings = Settings()

        @wrap
        def call(x):
            own = copy.deepcopy(settings)
            return keep(own), x * len(own.shifts)

        (first, a), (second, b) = (call(torch.ones(2).to("xla")) for _ in range(2))
        return first is second, a, b, settings.shifts

    actual, expected, _ = both(program, may_warn=True)
    assert_same_outcome(actual, expected)


def test_messages_are_given_on_every_call_from_their_own_line(caplog):
    def talk(x):
        x = x.tanh()
        LOGGER.info("rows: %d", len(x))
        warnings.warn("careful", UserWarning, stacklevel=1)
        return x.exp()

    def program(wrap):
        call = wrap(talk)
        caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for level in (logging.INFO, logging.ERROR, logging.INFO):
                caplog.set_level(level, LOGGER.name)
                call(torch.ones(2).to("xla"))
        logged = [(x.message, x.pathname, x.lineno, x.funcName) for x in caplog.records]
        return logged, [(str(x.message), x.filename, x.lineno) for x in caught]

    actual, expected, nodes = both(program)
    assert actual == expected and list(map(len, actual)) == [2, 3] and nodes == 3


def test_dynamo_sees_nothing_of_scan_layers():
    from torch_xla.experimental.scan_layers import scan_layers

    class Scanning(Net):
        def forward(self, x):
            return self.head(scan_layers(self.layers, x.tanh()).tanh()).sum()

    def program(wrap):
        model = wrap(Scanning().to("xla"))
        for _ in range(3):
            with mock.patch.object(payoff.Judge, "note", lambda _, counts: seen.append(counts)):
                model(torch.ones(2, 4).to("xla")).backward()
        return [param.grad for param in model.parameters() if param.grad is not None]

    seen = []
    actual, expected, nodes = both(program)
    assert_same_outcome(actual, expected)
    assert nodes == 3 * 3 and seen[-1].frames <= 2


@pytest.mark.parametrize("ops", [1, 8])
def test_a_call_that_does_not_pay_is_left_alone(ops):
    def cut(x):
        for _ in range(ops):
            x = x.tanh()
        time.time()
        return x

    class Model(nn.Module):
        def forward(self, x):
            return cut(x)

    model, ones, nodes = xla_optim.capture(Model()), torch.ones(2).to("xla"), []
    with our_warnings(allowed=True):
        for _ in range(payoff.PATIENCE + 3):
            with traced() as counts:
                result = model(ones)
            nodes.append(counts.nodes)
    torch.testing.assert_close(result.cpu(), cut(torch.ones(2)))
    assert (nodes[1], nodes[-1]) == (1, int(ops > 1))


def test_a_library_gets_one_warning_that_names_it():
    def source(name):
        return f"def {name}(x):\n    x = x.tanh()\n    x.sum().item()\n    return x.exp()\n"

    library = types.ModuleType("lib")
    exec(compile(source("f") + source("g"), "/site-packages/lib/a.py", "exec"), vars(library))
    with our_warnings(allowed=True) as caught:
        xla_optim.capture(lambda x: library.g(library.f(x)))(torch.ones(2).to("xla"))
    [message] = [str(x.message) for x in caught]
    assert "That is in lib," in message and re.search(f"called from {re.escape(__file__)}", message)
