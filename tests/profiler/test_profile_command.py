"""`xla-optim profile`, run in this process unless the test is about processes."""

import json
import os
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from profiled_training import hook_state

from xla_optim.tools.cli import main

SCRIPT = """\
import os, signal, sys, torch, torch_xla
print("arguments", sys.argv[1:], __name__)
param = torch.ones(5).to("xla").requires_grad_()
optimizer = torch.optim.SGD([param], lr=0.125)
for step in range(1, 6):
    optimizer.zero_grad()
    loss = (param * param).sum()
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    {line_11}
print("finished")
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def hangups_are_not_ignored():
    """As they are under `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def script(line_11="pass", name="train.py"):
    Path(name).write_text(SCRIPT.format(line_11=line_11))
    return name


@pytest.fixture
def command(capfd):
    def run(*arguments):
        try:
            code = main(["profile", *arguments])
        except SystemExit as refusal:
            code = refusal.code
        return code, *capfd.readouterr()

    return run


@pytest.mark.xla
def test_table_names_the_line_and_the_script_keeps_its_arguments(command):
    import torch_xla  # noqa: F401

    before = hook_state(), sys.argv[:], sys.path[:]
    code, out, _ = command(script("loss.item()"), "--json", "--h", "-m")
    assert code == 0
    assert out.startswith("arguments ['--json', '--h', '-m'] __main__\nfinished\n")
    assert "5 steps of torch.optim.SGD (2 warm-up)" in out
    assert "[sync] 3 host reads (.item()) in steps 3-5\n    at train.py:11\n    Remedy:" in out
    assert out.isascii() and "\x1b" not in out
    assert (hook_state(), sys.argv, sys.path) == before


@pytest.mark.xla
def test_json_of_a_module_stopped_early(command):
    script("os.write(1, b'native noise')", name="trainer_module.py")
    code, out, err = command("--json", "--steps", "3", "-m", "trainer_module", "x")
    result = json.loads(out)
    [report] = result["reports"]
    assert (code, result["command"]) == (0, "-m trainer_module x")
    assert [step["number"] for step in report["steps"]] == [1, 2, 3]
    assert report["median_ms"]["sync"] == report["steps"][2]["sync_ms"]
    assert "arguments ['x']" in err and "native noise" in err and "finished" not in err


@pytest.mark.xla
@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("pass", ["--fail-on", "sync,recompile,fallback"], 0),
        ("loss.item()", ["--fail-on", "sync", "--fail-on", "fallback"], 1),
        ("loss.item()", ["--fail-on", "recompile,fallback"], 0),
        ("loss.detach().median()", ["--fail-on", "fallback"], 1),
        ("kept = loss.pow(step + 0.371)", ["--fail-on", "recompile"], 1),
        ("pass", ["--fail-on", "recompile", "--steps", "2"], 2),
    ],
)
def test_fail_on(command, line, options, expected):
    assert command(*options, script(line))[0] == expected


@pytest.mark.xla
@pytest.mark.parametrize(
    ("ending", "expected", "message"),
    [
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{folder}/train.py", line 11'),
        ("param.item()", 1, "Traceback"),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('out of data')", 1, "out of data\n"),
        ("signal.raise_signal(signal.SIGTERM)", 143, ""),
        ("signal.raise_signal(signal.SIGHUP)", 129, ""),
        ("raise KeyboardInterrupt", 130, "Traceback"),
    ],
)
def test_script_that_ends_badly_keeps_its_report_and_code(command, ending, expected, message):
    code, out, err = command("--fail-on", "sync", script(f"if step == 4: {ending}"))
    assert code == expected and "4 steps of torch.optim.SGD" in out
    assert err.startswith(message.format(folder=Path.cwd())) and "profiler" not in err
    assert "eval_frame" not in err


@pytest.mark.xla
def test_a_healthy_run_that_saves_checkpoints_passes_with_our_optimizers(command, undoing_swaps):
    saving = "step > 2 and torch.save(optimizer.state_dict(), 'saved.pt')"
    source = SCRIPT.format(line_11=saving).replace("ones(5)", "ones(977)")
    source = source.replace(
        "SGD([param]", "AdamW([param, other := param.detach().neg().requires_grad_()]"
    )
    Path("train.py").write_text(source.replace("param * param", "param * other"))
    code, out, _ = command("--swap", "--json", "--fail-on", "recompile", "train.py")
    [report] = json.loads(out)["reports"]
    assert (code, report["optimizers"], report["steady"]["compiles"]) == (0, ["xla_optim.AdamW"], 1)


@pytest.mark.xla
def test_a_script_that_deletes_its_folder(command, monkeypatch):
    (folder := Path("work").absolute()).mkdir()
    monkeypatch.chdir(folder)
    name = script("loss.item(); step == 4 and __import__('shutil').rmtree(os.getcwd())")
    code, out, _ = command("--html", "page.html", name)
    assert code == 0 and "train.py:11" in out and "train.py:11" in Page(folder / "page.html").text


UNRULY = """\
import atexit, os, signal, sys, torch
atexit.register(os.write, 1, b"at exit")
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
log = open("log.txt", "w")
{streams}
for step in range(1000):
    try:
        optimizer.step()
        {in_loop}
    except:
        pass
"""


@pytest.mark.parametrize(
    ("options", "streams", "in_loop", "code", "steps"),
    [
        ("--json", "sys.stdout.close()", "pass", 0, 1000),
        ("--json", "del sys.stderr", "step == 3 and os._exit(3)", 3, 4),
        ("--json --steps 5", "sys.stdout = sys.stderr = log", "pass", 0, 5),
        ("", "os.dup2(log.fileno(), 1)", "step == 3 and signal.raise_signal(1)", 129, 4),
    ],
)
def test_no_script_loses_its_report(options, streams, in_loop, code, steps):
    Path("train.py").write_text(UNRULY.format(streams=streams, in_loop=in_loop))
    arguments = [sys.executable, "-m", "xla_optim", "profile", *options.split(), "train.py"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert (done.returncode, Path("log.txt").read_text()) == (code, ""), done.stderr
    if options:
        assert len(json.loads(done.stdout)["reports"][0]["steps"]) == steps
    else:
        assert "Nothing ran on an XLA device" in done.stdout


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.xla
def test_page_and_trace_with_an_odd_file_name(command):
    name = script("os.chdir(os.sep); loss.item()", name='<img src="x">&amp;\x1b.py')
    folder = Path.cwd()
    code, out, _ = command("--html", "page.html", "--trace", "trace.json", name)
    assert code == 0 and "\x1b" not in out and "\\x1b.py:11" in out

    page = Page(folder / "page.html")
    assert f"{name}:11" in page.text and "add_" in page.text
    assert page.tags.count("rect") == 5 * 4
    assert {"img", "script", "link"}.isdisjoint(page.tags)
    assert {"src", "href"}.isdisjoint(page.attributes)

    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event["name"].startswith("step ")]
    assert [event["args"]["host_reads"] for event in steps] == [0, 1, 1, 1, 1]
    updates = [event for event in events if event["name"] == "optimizer.step()"]
    ops = [event for event in events if event["name"] == "add_"]
    assert len(updates) == 5 and len(ops) == 2
    for op, update, step in zip(ops, updates, steps, strict=False):
        assert step["ts"] <= update["ts"] <= op["ts"] <= update["ts"] + update["dur"]


LAUNCHED = """\
import os, signal, threading
os.environ["CPU_NUM_DEVICES"] = "2"
import torch, torch_xla

in_step = threading.Barrier(2, timeout=120)

def train(index):
    param = torch.ones(3).to("xla").requires_grad_()
    optimizer = torch.optim.SGD([param], lr=0.125)
    for step in range(10**9):
        optimizer.zero_grad()
        (param * param).sum().backward()
        optimizer.step()
        torch_xla.sync()
        param.sum().item()
        if step == 5 and in_step.wait() == 0:
            os.kill(os.getppid(), signal.SIGTERM)

if __name__ == "__main__":
    torch_xla.launch(train)
"""


@pytest.mark.xla
def test_interrupted_launch_gives_a_report_per_replica():
    Path("launched.py").write_text(LAUNCHED)
    arguments = ["-m", "xla_optim", "profile", "--json", "--steps=5000", "--trace=t.json"]
    arguments.append("launched.py")
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 143, done.stderr
    reports = json.loads(done.stdout)["reports"]
    assert [report["replica"] for report in reports] == [0, 1]
    for report in reports:
        assert 3 <= report["steady"]["steps"] < 4998
        assert ("sync", 15) in [(found["kind"], found["line"]) for found in report["findings"]]
        assert "torch_xla counts per process" in report["notes"][-1]
    # On one clock only one of them starts at zero, and neither passes the barrier early.
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    sixth = [event for event in events if event["name"].split()[:2] == ["step", "6"]]
    last = [
        max(x["ts"] + x.get("dur", 0) for x in events if x["pid"] == pid and "ts" in x)
        for pid in (1, 2)
    ]
    assert len(sixth) == 2 and max(x["ts"] + x["dur"] for x in sixth) <= min(last)
    assert [x["ts"] for x in events if x.get("ts") == 0 and x["tid"] == 1] == [0]


CPU_SCRIPT = """\
import torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(4):
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [("pass", "No optimizer step was completed."), (CPU_SCRIPT, "Nothing ran on an XLA device")],
)
def test_nothing_to_profile(command, source, message):
    Path("other.py").write_text(source)
    code, out, _ = command("--html", "page.html", "other.py")
    assert code == 0 and out.strip().startswith(message) and message in Page("page.html").text
    code, _, err = command("--fail-on", "sync", "other.py")
    assert code == 2 and "cannot judge" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "no such script: 'absent.py'"),
        (["-m", "absent.train"], "no module named 'absent.train'"),
        (["--steps", "0", "train.py"], "'0' is not a whole number from 1 up"),
        (["--fail-on", "sync,slow", "train.py"], "'slow' is not one of sync, recompile, fallback"),
        (["--html", "train.py", "config.py"], "'train.py' is a script"),
        (["--trace", os.path.join("absent", "t.json"), "train.py"], "in an existing folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(command, arguments, message):
    script()
    code, out, err = command(*arguments)
    assert (code, out) == (2, "") and message in err and "Traceback" not in err
