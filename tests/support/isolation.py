"""Calls functions in another process, so that a crash fails one call and not the run."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


class Crashed(Exception):
    pass


class Isolated:
    """Keeps its process from call to call, because importing torch_xla takes seconds."""

    def __init__(self):
        self._pool = None

    def call(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise Crashed from None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
