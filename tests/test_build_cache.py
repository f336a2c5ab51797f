import multiprocessing
import os
import shlex
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from xla_optim import build_cache, config

SOURCE = 'extern "C" int answer() { return ANSWER; }'
FLAGS = ["-DANSWER=42"]
# Forked children need no second import of torch. They run no torch op, so its threads are no risk.
FORK = multiprocessing.get_context("fork")


class Compiler:
    """The real compiler behind a script that counts builds, and can stall one."""

    def __init__(self, folder):
        self.script, self.log, self.stall = folder / "cxx", folder / "builds", folder / "stall"
        self.stalled = folder / "stalled"
        self.log.touch()
        wait = f'touch "{self.stalled}"; while [ -e "{self.stall}" ]; do sleep 0.1; done'
        self.script.write_text(
            "#!/bin/sh\n"
            f'[ "$1" = --version ] || {{ echo >> "{self.log}"; '
            f'[ -e "{self.stall}" ] && {{ {wait}; exit 1; }}\n'
            "}\n"
            f'exec {shlex.join(config.compiler())} "$@"\n'
        )
        self.script.chmod(0o700)

    @property
    def builds(self):
        return len(self.log.read_text())


@pytest.fixture(autouse=True)
def compiler(monkeypatch, tmp_path):
    compiler = Compiler(tmp_path)
    (tmp_path / "tmp").mkdir(mode=0o700)
    monkeypatch.setenv("CXX", str(compiler.script))
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return compiler


@pytest.fixture
def user_cache(tmp_path):
    return tmp_path / "cache" / f"user-{os.geteuid()}"


def load(source=SOURCE, flags=FLAGS, **options):
    return build_cache.load_library("example", source, flags, **options)


def check_answer():
    assert load().answer() == 42


def run_in_processes(function, count=1):
    processes = [FORK.Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


def test_builds_once_into_a_private_directory(compiler, user_cache):
    assert [load().answer(), load().answer(), compiler.builds] == [42, 42, 1]
    assert Path(load()._name).parent == user_cache
    assert stat.S_IMODE(user_cache.stat().st_mode) == 0o700


def test_each_part_of_the_key_forces_a_build(monkeypatch, compiler):
    check_answer()
    assert load(source=SOURCE.replace("ANSWER", "ANSWER + 1")).answer() == 43
    assert load(flags=["-DANSWER=7"]).answer() == 7
    load(key=["avx2"])
    monkeypatch.setattr(torch, "__version__", "2.0.0")
    load()
    other_abi = not torch.compiled_with_cxx11_abi()
    monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: other_abi)
    load()
    monkeypatch.setenv("CXX", f"env {compiler.script}")
    load()
    assert compiler.builds == 7


def test_many_processes_share_one_build(compiler):
    run_in_processes(check_answer, count=6)
    assert compiler.builds == 1


def test_many_threads_share_one_build(compiler):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: load().answer(), range(6))) == [42] * 6
    assert compiler.builds == 1


def test_killed_build_blocks_nobody_and_is_cleaned_up(compiler, user_cache):
    compiler.stall.touch()
    builder = FORK.Process(target=load)
    builder.start()
    while not compiler.stalled.exists() and builder.is_alive():
        time.sleep(0.01)
    builder.kill()
    builder.join()
    compiler.stall.unlink()
    (leftover,) = user_cache.glob("building-*")
    os.utime(leftover, (0, 0))

    check_answer()
    assert not leftover.exists()


@pytest.mark.parametrize("pattern", ["*.so", "*.sha256"])
def test_truncated_file_is_rebuilt(compiler, user_cache, pattern):
    run_in_processes(check_answer)  # Not here: truncating a mapped library would kill this process.
    (file,) = user_cache.glob(pattern)
    os.truncate(file, file.stat().st_size // 3)
    check_answer()
    assert compiler.builds == 2


def block_with_a_file(user_cache):
    # Stands in for a read-only home, whose permissions would not stop root.
    user_cache.rmdir()
    user_cache.parent.rmdir()
    user_cache.parent.touch()


def replace_with_a_link(user_cache):
    user_cache.symlink_to(user_cache.rename(user_cache.with_name("elsewhere")))


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(block_with_a_file, id="unwritable"),
        pytest.param(replace_with_a_link, id="link"),
        pytest.param(lambda folder: folder.chmod(0o770), id="shared"),
        pytest.param(lambda folder: folder.parent.chmod(0o777), id="shared parent"),
    ],
)
def test_unusable_cache_falls_back_to_the_temporary_directory(compiler, user_cache, spoil):
    user_cache.parent.mkdir(mode=0o700)
    user_cache.mkdir(mode=0o700)
    spoil(user_cache)
    with pytest.warns(UserWarning, match="Set XLA_OPTIM_CACHE_DIR") as caught:
        load()
        library = load()
    assert len(caught) == 1
    assert (library.answer(), compiler.builds) == (42, 1)
    assert Path(library._name).is_relative_to(tempfile.gettempdir())


def test_directories_of_another_user_are_refused(monkeypatch, compiler):
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.raises(build_cache.BuildError, match=r"(?s)XLA_OPTIM_CACHE_DIR.*this user owns"):
        load()
    assert compiler.builds == 0


def test_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build_cache.BuildError, match=r"no-such-compiler.*apt install g\+\+"):
        load()


def test_filled_cache_needs_no_compiler(monkeypatch):
    built = load()._name
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert load()._name == built


def test_failed_build_shows_the_compilers_output(user_cache):
    with pytest.raises(build_cache.BuildError, match=r"error.*ANSWER"):
        load(flags=[])
    assert [path for path in user_cache.iterdir() if path.suffix != ".lock"] == []


def test_failure_is_remembered_until_a_setting_changes(monkeypatch, tmp_path, compiler):
    def fail(source):
        with pytest.raises(build_cache.BuildError) as caught:
            load(source)
        return str(caught.value)

    check_answer()
    assert fail("one mistake") == fail("another")
    check_answer()  # What is cached still loads.
    assert compiler.builds == 2
    assert load(flags=["-DANSWER=7"]).answer() == 7  # Other flags may suit the compiler.
    monkeypatch.setenv("CXX", f"env {compiler.script}")
    fail("one mistake")
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(tmp_path / "other"))
    check_answer()
    assert compiler.builds == 5


def test_lock_of_a_hung_build_is_given_up_on(compiler):
    def hang():
        with pytest.raises(build_cache.BuildError):
            load()

    compiler.stall.touch()
    builder = FORK.Process(target=hang)
    builder.start()
    try:
        while not compiler.stalled.exists() and builder.is_alive():
            time.sleep(0.01)
        with pytest.raises(build_cache.BuildError, match=r"Another build .* still holds"):
            load(timeout=0.2)
    finally:
        compiler.stall.unlink()
        builder.join()
    assert compiler.builds == 1


def test_compiler_that_fills_the_cache_moves_to_the_temporary_directory(compiler, user_cache):
    full = f'case "$*" in *{user_cache}*) echo "ld: No space left on device" >&2; exit 1;; esac'
    compiler.script.write_text(compiler.script.read_text().replace("exec ", f"{full}\nexec "))
    with pytest.warns(UserWarning, match="No space left on device"):
        check_answer()


def test_name_may_not_be_a_path():
    with pytest.raises(ValueError, match="name"):
        build_cache.load_library("../example", SOURCE, FLAGS)
