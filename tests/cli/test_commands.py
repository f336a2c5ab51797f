"""`xla-optim bench` and `doctor`, and the wheel."""

import importlib.util
import json
import math
import re
import types
import zipfile
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim.tools.bench import comparison, models, modes
from xla_optim.tools.cli import bench, main

from support.training import run_python, xla_counts

ROOT = Path(__file__).parents[2]


@pytest.mark.xla
def test_bench_from_a_built_wheel(tmp_path):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        assert "xla_optim/py.typed" in archive.namelist()
        (metadata,) = (archive.read(x) for x in archive.namelist() if x.endswith("/METADATA"))
    # The extra is only read here, and never installed.
    assert re.search(rb"Requires-Dist: torch.xla\[tpu\].*extra == .tpu.", metadata)
    installed = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}

    arguments = ["--quick", "--json", "--optimizer", "sgd", "--model", "lora"]
    result = json.loads(run_python("-m", "xla_optim", "bench", *arguments, **installed))
    ours = result["rows"]["ours"]
    assert list(result["rows"]) == ["torch", "syncfree", "ours"]
    assert (ours["compiles"], ours["host_reads"]) == (1, 0)
    assert ours["weight_difference"] < 1e-5
    assert "step(): torch.optim / ours" in bench.table(result)
    assert "Ran on the CPU (XLA:CPU).\nNo TPU or GPU was used" in bench.table(result)
    # Changing the label stands in for a run on a TPU.
    assert bench.table(result | {"hardware": "TPU"}).endswith("Ran on a TPU (XLA:TPU).")

    (tmp_path / "train.py").write_text(
        "import torch; print(type(torch.optim.SGD([torch.ones(1)])))"
    )
    assert "xla_optim" in run_python("-m", "xla_optim", "run", "train.py", **installed)

    report = run_python("-m", "xla_optim", "doctor", **installed)
    for line in (
        "torch_xla          2.",
        "NAdam on cpu       kernel",
        "AdamW on xla       xla",
        "built at",
        "the CPU (XLA:CPU).",
    ):
        assert line in report


@pytest.mark.xla
def test_the_reference_loop_compiles_once():
    from xla_optim.tools.bench.worker import Loop

    loop = Loop("reference", modes.Mode("ours", "", "xla_optim.Adam"))
    with xla_counts() as counts:
        loop.run(3)
    assert (counts.compiles, counts.executions, counts.host_reads) == (1, 3, 0)


@pytest.mark.xla
def test_the_benchmarks_own_models_are_captured(monkeypatch):
    """Capture leaves the rest of the package's code to Python."""
    monkeypatch.setattr(models, "reference_model", lambda: torch.nn.Linear(10, 1))
    model = xla_optim.capture(models.TRAINED["reference"].build("xla"), strict=True)
    batch = {name: x.to("xla") for name, x in models.TRAINED["reference"].batch().items()}
    assert type(model(**batch).grad_fn).__name__ == "_ResultBackward"


@pytest.mark.xla
@pytest.mark.parametrize(
    ("model", "tensors"), [("transformers-gpt2", 16), ("transformers-llama-lora", 4)]
)
def test_a_captured_transformers_model_launches_once_a_step(model, tensors, monkeypatch, tmp_path):
    from xla_optim.tools.bench.worker import Loop

    for package in models.TRAINED[model].packages:
        pytest.importorskip(package)
    monkeypatch.setattr(models, "LAYERS", 1)
    loop = Loop(model, modes.for_whole_step("AdamW")[-1])
    loop.warm_up(comparison.WARM_UP_STEPS)
    loop.run(2)
    assert min(loop.run_for_cpu_time(2)) > 0
    row = loop.finish(tmp_path / "weights.pt")
    assert [row[f"{name}_per_step"] for name in ("compiles", "host_reads", "launches")] == [0, 0, 1]
    # GPT-2's tied embedding counts once, and Llama trains only its adapters.
    assert len(torch.load(tmp_path / "weights.pt", weights_only=True)) == tensors

    result = {"model": model, "hardware": "CPU", "torch": "", "torch_xla": "", "steps": 8}
    text = bench.table(result | {"rows": {"captured": {"label": "", **row}}, "ratios": {}})
    assert "first step s" in text


@pytest.mark.xla
@pytest.mark.parametrize(
    ("flags", "optimizer"), [([], "AdamW"), (["--quick", "--optimizer", "adam"], "Adam")]
)
def test_a_transformers_model_has_four_rows(flags, optimizer, monkeypatch):
    pytest.importorskip("transformers")
    chosen = []
    monkeypatch.setattr(comparison, "compare", lambda modes, *_, **__: chosen.extend(modes))
    assert main(["bench", "--json", "--model", "transformers-gpt2", *flags]) == 0
    assert [mode.key for mode in chosen] == ["torch", "ours", "compiled", "captured"]
    assert {mode.optimizer.rpartition(".")[2] for mode in chosen} == {optimizer}


@pytest.mark.xla
def test_bench_names_the_packages_that_a_model_needs(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    missing = ("transformers", "peft")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name in missing else find_spec(name)
    )
    assert main(["bench", "--model", "transformers-llama-lora"]) == 2
    assert "pip install transformers peft" in capsys.readouterr().err


@pytest.mark.xla
def test_a_contender_that_fails_is_reported():
    broken = modes.Mode("ours", "broken", "xla_optim.Adam", {"lr": -1})
    with pytest.raises(comparison.BenchError, match=r"(?s)broken failed.*Invalid learning rate"):
        comparison.compare([broken], "lora", 1, lambda message: None)


def test_each_mode_gets_only_its_own_switch(monkeypatch):
    monkeypatch.setenv(xla_optim.config.XLA_SWITCH, "1")
    chosen = {mode.key: mode.environment() for mode in modes.for_optimizer("Adam", extended=True)}
    assert [key for key, env in chosen.items() if xla_optim.config.XLA_SWITCH in env] == [
        "unfunctionalized"
    ]
    assert chosen["shim"][xla_optim.config.SHIM_SWITCH] == "1"
    assert len(modes.all_of_ours()) == 20


def test_shape_sets_have_the_real_models_sizes():
    sizes = {name: sum(map(math.prod, make())) for name, make in models.SHAPE_SETS.items()}
    assert (sizes["gpt2"], sizes["bert"], sizes["resnet50"]) == (124439808, 109482240, 25557032)
    assert len(list(models.reference_model().parameters())) == 200


def test_three_quarters_of_the_llama_shapes_are_too_large_to_pack():
    sizes = [math.prod(shape) for shape in models.SHAPE_SETS["llama"]()]
    assert (len(sizes), sum(size > 16384 for size in sizes)) == (200, 155)


def test_an_unknown_optimizer_lists_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--optimizer", "Adom"])
    assert "AdamW" in capsys.readouterr().err


def test_doctor_warns_of_an_unsafe_switch(monkeypatch, capsys):
    monkeypatch.setenv(xla_optim.config.XLA_SWITCH, "1")
    monkeypatch.setattr("xla_optim.compat.xla_runtime.installed_version", lambda: None)
    monkeypatch.setattr("xla_optim.shim.build", lambda: Path("shim.so"))
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "warning: XLA_DISABLE_FUNCTIONALIZATION" in output
    assert "XLA_DISABLE_FUNCTIONALIZATION=1" in output


@pytest.mark.xla
def test_doctor_checks_each_device_and_finds_a_wrong_update(monkeypatch, capsys):
    from xla_optim.backends.xla.runner import XlaRunner
    from xla_optim.tools.cli import check

    assert {row.name for row in check.ROWS} == set(xla_optim.optimizers.BY_NAME)
    monkeypatch.setattr("xla_optim.shim.build", lambda: Path("shim.so"))
    monkeypatch.setattr(check, "ROWS", [check.ROWS[4], *check.ROWS[-10:-7], *check.ROWS[-5::4]])
    assert main(["doctor", "--check"]) == 0
    rows = [x for x in capsys.readouterr().out.splitlines() if x.startswith(("| AdamW", "| SGD"))]
    assert [row.split("|")[3].split()[0] for row in rows] == ["xla"] * 6

    monkeypatch.setattr(check, "ROWS", check.ROWS[:1])
    monkeypatch.setattr(XlaRunner, "_commit", lambda *_: None)
    assert main(["doctor", "--check"]) == 1
    assert "warning: AdamW on xla: it differs by 1.0e+00" in capsys.readouterr().out


def test_doctor_says_whether_it_found_an_accelerator(monkeypatch, capsys):
    """A module that says it is available stands in for TorchTPU."""
    monkeypatch.setattr("xla_optim.compat.xla_runtime.installed_version", lambda: None)
    monkeypatch.setattr("xla_optim.shim.build", lambda: Path("shim.so"))
    monkeypatch.setattr("xla_optim.tools.cli.doctor._EXAMPLES", ())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main(["doctor"])
    assert "Ran on the CPU.\nNo TPU or GPU was used" in capsys.readouterr().out
    vendor = types.SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(torch, "privateuseone", vendor, raising=False)
    main(["doctor"])
    assert capsys.readouterr().out.endswith("CPU and the privateuseone device (PrivateUse1).\n")


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"xla-optim {xla_optim.__version__}\n"
    assert (ROOT / "tests" / "fixtures" / f"{xla_optim.__version__}.pt").exists()
