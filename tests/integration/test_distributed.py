"""Jobs that need a process, or several, of their own. Each script asserts as it goes."""

from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python

JOBS = Path(__file__).parent / "jobs"


@pytest.mark.xla
@pytest.mark.parametrize("job", ["training", "checkpoints", "sharded_state", "host_memory"])
def test_spmd(job, tmp_path):
    env = {"CPU_NUM_DEVICES": "4"} | QUICK_COMPILE
    output = run_python("-m", "support.offline", JOBS / "spmd.py", job, tmp_path, env=env)
    assert "passed" in output


@pytest.mark.xla
def test_one_host_of_a_pod(tmp_path):
    env = {"CPU_NUM_DEVICES": "4"} | QUICK_COMPILE
    assert "passed" in run_python("-m", "support.offline", JOBS / "pod.py", tmp_path, env=env)


@pytest.mark.xla
def test_launch_zero_and_fsdp():
    assert "passed" in run_python("-m", "support.offline", JOBS / "replicas.py")


@pytest.mark.parametrize("ranks", [2, 4])
def test_dtensors(ranks, tmp_path):
    assert run_python(JOBS / "dtensors.py", ranks, tmp_path).count("passed") == ranks


@pytest.mark.xla
def test_matrices_are_dealt_out_under_spmd():
    env = {"CPU_NUM_DEVICES": "4"} | QUICK_COMPILE
    output = run_python("-m", "support.offline", JOBS / "spmd_matrices.py", env=env)
    print(output)  # The manual's figures.
    assert "passed" in output


def test_ddp_and_fsdp2_on_two_gloo_ranks(tmp_path):
    assert run_python(JOBS / "gloo.py", tmp_path / "store").count("passed") == 2


@pytest.mark.xla
@pytest.mark.parametrize("mode", ["plain", "captured"])
def test_soak(mode):
    assert "passed" in run_python(JOBS / "soak.py", mode)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("job", "env"),
    [
        ("capture_models.py", {}),
        ("capture_programs.py", {"XLA_COMPILATION_CACHE_SIZE": "8"}),
        ("capture_spmd.py", {"CPU_NUM_DEVICES": "4"}),
    ],
    ids=["models", "programs", "spmd"],
)
def test_capture(job, env, tmp_path):
    env = env | QUICK_COMPILE
    assert "passed" in run_python("-m", "support.offline", JOBS / job, cwd=tmp_path, env=env)


@pytest.mark.xla
def test_capture_on_several_hosts_and_devices(tmp_path):
    # What the two hosts check afterwards differs too, to save starting more processes.
    for host, env in enumerate([{}, {"XLA_ENABLE_PARAM_ALIASING": "0"}]):
        env = env | {"PYTHONHASHSEED": str(host + 1), "CPU_NUM_DEVICES": "2"} | QUICK_COMPILE
        env["XLA_FLAGS"] += " --xla_allow_excess_precision=false"
        job = JOBS / "capture_hosts.py"
        assert "passed" in run_python("-m", "support.offline", job, host, cwd=tmp_path, env=env)
    first, second = ((tmp_path / f"{host}.hlo").read_text() for host in range(2))
    assert " dot(" in first and first == second


@pytest.mark.xla
@pytest.mark.parametrize(
    ("check", "variable", "value"),
    [
        ("torch_is_left_as_it_was", "PJRT_DEVICE", "CPU"),
        ("narrowed_types", "XLA_USE_BF16", "1"),
        ("narrowed_types", "XLA_USE_32BIT_LONG", "1"),
        ("a_collective_in_a_function", "XLA_ALWAYS_ALLREDUCE", "1"),
        ("spmd_uploads_no_activation", "CPU_NUM_DEVICES", "4"),
    ],
)
def test_capture_with_a_setting(check, variable, value):
    job, env = JOBS / "capture_settings.py", {variable: value} | QUICK_COMPILE
    assert "passed" in run_python("-m", "support.offline", job, check, env=env)
