"""Chooses the steps to probe. Their times are left out of the headline figures."""

_EXTRA_PROBES = 8


class ProbeSchedule:
    def __init__(self, warmup: int) -> None:
        # The warm-up is not timed anyway. A second look, once things settle, steadies the ranking.
        self._planned = {max(warmup, 1), warmup + 4}
        self._extra = _EXTRA_PROBES

    def request(self, step: int, after_probe: bool) -> bool:
        """Ask for one more probed step. Returns whether it, or the one after it, will be."""
        if step in self._planned:
            return True
        if not self._extra:
            return False
        self._extra -= 1
        # Leave a timed step between two probed ones.
        self._planned.add(step + 1 if after_probe else step)
        return True

    def probes(self, step: int) -> bool:
        return step in self._planned
