import pytest

from xla_optim import build_cache, shim

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror", "-Wl,-z,defs"]


@pytest.mark.xla
def test_builds_with_warnings_as_errors():
    source, flags, headers = shim._recipe()
    library = build_cache.load_library(
        "strict", source, [*flags, *STRICT], key=headers, timeout=shim.BUILD_TIMEOUT_SECONDS
    )
    assert library.xla_optim_shim_fast_path_calls() == 0
