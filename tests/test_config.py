import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from xla_optim import config

SHIM = "TORCH_DISABLE_FUNCTIONALIZATION_META_REF"
TORCHS = "TORCH_DISABLE_FUNCTIONALIZATION_META_REFERENCE"
BOOLEANS = [("XLA_OPTIM_WATCH", config.watch), (SHIM, config.shim)]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name in config.VARIABLES or name.startswith("XLA_OPTIM_"):
            monkeypatch.delenv(name)


@pytest.mark.filterwarnings("error")
def test_defaults():
    config.check_environment()
    assert (config.backend(), config.watch(), config.shim()) == (None, False, False)
    assert (config.settings(), config.unsafe_switches()) == ({}, [])


@pytest.mark.parametrize(("name", "read"), BOOLEANS)
def test_boolean_spellings(monkeypatch, name, read):
    spellings = {True: ["1", "true", " YES ", "On\n"], False: ["0", "False", "no", " OFF", "", " "]}
    for expected, values in spellings.items():
        for value in values:
            monkeypatch.setenv(name, value)
            assert read() is expected, value


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("XLA_OPTIM_WATCH", "1, true, yes, on, 0, false, no, off"),
        (SHIM, "1, true, yes, on, 0, false, no, off"),
        ("XLA_OPTIM_BACKEND", "xla, aten, kernel, foreach, tensor"),
    ],
)
def test_bad_value_names_the_variable_and_its_choices(monkeypatch, name, choices):
    monkeypatch.setenv(name, "2")
    with pytest.raises(ValueError, match=f"{name}='2'.*{choices}"):
        config.check_environment()


def test_backend_is_read_at_each_call(monkeypatch):
    for value, expected in [(" Foreach ", "foreach"), ("xla", "xla"), ("", None)]:
        monkeypatch.setenv("XLA_OPTIM_BACKEND", value)
        assert config.backend() == expected


@pytest.mark.parametrize(
    ("typed", "meant"), [("BACKND", "BACKEND"), ("CACHE", "CACHE_DIR"), ("watch", "WATCH")]
)
def test_unknown_name_warns_with_the_nearest(monkeypatch, typed, meant):
    monkeypatch.setenv(f"XLA_OPTIM_{typed}", "1")
    with pytest.warns(UserWarning, match=f"XLA_OPTIM_{typed} .* XLA_OPTIM_{meant}\\?"):
        config.check_environment()


@pytest.mark.parametrize(("version", "is_ours"), [("2.6.0", True), ("2.10.0+cpu", False)])
def test_torchs_spelling_is_ours_only_where_torch_lacks_it(monkeypatch, version, is_ours):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv(TORCHS, "1")
    assert config.shim() is is_ours
    assert [TORCHS in text for text in config.unsafe_switches()] == ([] if is_ours else [True])
    monkeypatch.setenv(SHIM, "0")
    assert not config.shim()


def test_value_that_torch_would_ignore_warns(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.0")
    monkeypatch.setenv(TORCHS, "true")
    with pytest.warns(UserWarning, match="has no effect"):
        config.check_environment()
    assert config.unsafe_switches() == []


def test_xla_switch_is_read_as_torch_xla_reads_it(monkeypatch):
    for value, count in [("1", 1), ("true", 1), ("02", 1), ("0", 0), ("false", 0), ("yes", 0)]:
        monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", value)
        assert len(config.unsafe_switches()) == count, value


def test_cache_dir_precedence(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert config.cache_dir() == tmp_path / ".cache/xla_optim"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert config.cache_dir() == tmp_path / "xdg/xla_optim"
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", "~/mine")
    assert config.cache_dir() == tmp_path / "mine"
    assert list(tmp_path.iterdir()) == []


def test_cache_dir_of_a_user_without_a_home(monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert config.cache_dir() == Path(tempfile.gettempdir())
    monkeypatch.setattr(tempfile, "gettempdir", mock.Mock(side_effect=FileNotFoundError))
    assert config.cache_dir() == Path("/tmp")


def test_compiler_is_a_command_line(monkeypatch):
    monkeypatch.setenv("CXX", "ccache '/my tools/g++'")
    assert config.compiler() == ["ccache", "/my tools/g++"]
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(ValueError, match="CXX="):
        config.compiler()


def test_settings_lists_what_is_set(monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", " aten ")
    monkeypatch.setenv("XLA_OPTIM_WATCH", "")
    assert config.settings() == {"XLA_OPTIM_BACKEND": "aten"}


def test_docs_table_lists_every_variable():
    lines = (Path(__file__).parents[1] / "docs/environment.md").read_text().splitlines()
    documented = {line.split("`")[1] for line in lines if line.startswith("| `")}
    assert documented == set(config.VARIABLES)
