"""Keeps a command's own output apart from that of a script in the same process."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator


class Streams:
    """The standard streams as they were before the script could close or redirect them."""

    def __init__(self) -> None:
        self._originals = sys.stdout, sys.stderr
        self._out, self._err = os.dup(1), os.dup(2)

    def print(self, text: str, *, error: bool = False) -> None:
        self._flush()
        # A terminal that has hung up takes nothing, and the files are still to be written.
        with (
            contextlib.suppress(OSError),
            open(os.dup(self._err if error else self._out), "w", errors="backslashreplace") as file,
        ):
            print(text, file=file)

    def notify(self, message: str) -> None:
        self.print(f"xla-optim profile: {message}", error=True)

    @contextlib.contextmanager
    def reserving_stdout(self) -> Iterator[None]:
        """Sends the script's stdout to stderr, also what native code and replicas write to it."""
        self._flush()
        os.dup2(2, 1)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            self._flush()
            os.dup2(self._out, 1)
            atexit.register(os.dup2, self._err, 1)  # It runs before the script's own handlers.

    def _flush(self) -> None:
        for stream in [*self._originals, *map(vars(sys).get, ("stdout", "stderr"))]:
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
