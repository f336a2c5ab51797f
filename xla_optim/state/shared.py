"""What an optimizer keeps outside `state` and its groups: counters and switches.

A state dict has them in its groups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.backends.platforms import by_platform, platform_of
from xla_optim.compat import checkpoint_planners
from xla_optim.rule import Rule
from xla_optim.transforms import TRANSFORMS
from xla_optim.transforms.eight_bit import SECOND_CODES
from xla_optim.transforms.noise import ROUNDING_STEP
from xla_optim.transforms.storage import eight_bit_codec

_SWITCHED_ON = "switched_on"
COUNTERS = {name: kind for kind in TRANSFORMS for name in kind.counters}
KEYS = (*COUNTERS, _SWITCHED_ON)
_NAMES = checkpoint_planners.Names(
    counters=KEYS,
    options=options.FEATURES,
    entries=tuple(name for kind in TRANSFORMS for name in kind.entries),
    codes=SECOND_CODES,
    noise_count=ROUNDING_STEP,
)


@dataclass
class Shared:
    counters: dict[str, Tensor] = field(default_factory=dict)
    # By group, the options such as `momentum` that have been non-zero, and so have state.
    switches: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def load(cls, saved_groups: Sequence[Mapping[str, Any]]) -> "Shared":
        shared = cls()
        for name in COUNTERS if saved_groups else ():
            count = saved_groups[0].get(name, 0)
            count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
            if not (isinstance(count, int | float) and 0 <= count < 2**31 and count == int(count)):
                raise ValueError(f"{name} in the state dict must be a count, not {count!r}")
            shared.counters[name] = torch.tensor(int(count), dtype=torch.int32, device="cpu")
        for index, group in enumerate(saved_groups):
            shared.switches[index].update(str(group.get(_SWITCHED_ON, "")).split())
        return shared

    def save(
        self,
        groups: Sequence[dict[str, Any]],
        saved_groups: Sequence[dict[str, Any]],
        rules: Sequence[Rule],
    ) -> None:
        """Adds keys only for features in use, so that a plain checkpoint equals torch's."""
        for rule in rules:
            codes = codec.stored if (codec := eight_bit_codec(rule)) else ()
            checkpoint_planners.optional_keys.update(rule.repaired_keys, codes)
        for platform, _ in by_platform(param for group in groups for param in group["params"]):
            platform.mend_planners(_NAMES)
        for name, count in self.note_counts(groups).items():
            if count or _is_on(name, groups[0]):
                saved_groups[0][name] = count
        for index, group in enumerate(saved_groups):
            names = sorted(self.switches.get(index, ()))
            if idle := [name for name in names if options.same(group.get(name), 0)]:
                group[_SWITCHED_ON] = " ".join(idle)

    def note_counts(self, groups: Sequence[dict[str, Any]]) -> dict[str, int]:
        """Reads the counters. The first group gets a copy of those that are in use, because
        torch.distributed.checkpoint restores only the keys that a live group has."""
        counts = {}
        for name in COUNTERS if groups else ():
            counter, counts[name] = self.counters.get(name), 0
            if counter is not None and not counter.is_meta:
                counts[name] = int(platform_of(counter.device).fetch([counter])[0])
            if _is_on(name, groups[0]):
                groups[0][name] = counts[name]
        return counts

    @torch.inference_mode(False)
    def counter(self, name: str, device: torch.device) -> Tensor:
        """The counter of this name, which is first moved to `device` if it is elsewhere."""
        count = self.counters.get(name)
        if count is None or count.device != device:
            count = torch.zeros((), dtype=torch.int32, device="cpu") if count is None else count
            count = self.counters[name] = platform_of(device).transfer(count, device)
        return count


def _is_on(counter: str, group: Mapping[str, Any]) -> bool:
    return any(options.is_set(group, option) for option in COUNTERS[counter].defaults)
