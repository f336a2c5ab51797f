"""The lines that `xla-optim run` prints on stderr."""

import contextlib
import functools
import sys


def notify(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
        print(f"xla-optim: {message}", file=sys.stderr)


notify_once = functools.cache(notify)
