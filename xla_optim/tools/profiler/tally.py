"""Counts an event over any number of steps in bounded memory."""

from dataclasses import dataclass, field

_LISTED_STEPS = 20


@dataclass
class Tally:
    count: int = 0
    step_count: int = 0
    first_steps: list[int] = field(default_factory=list)
    last_step: int = 0

    def add(self, step: int, count: int) -> None:
        self.absorb(Tally(count, 1, [step], step))

    def absorb(self, other: "Tally") -> None:
        """Adds the other's events. A step in which both had some counts once."""
        steps = {*self.first_steps, *other.first_steps}
        shared = len(self.first_steps) + len(other.first_steps) - len(steps)
        if 0 < shared == min(len(self.first_steps), len(other.first_steps)):
            # Events that agree in every listed step are taken to go on together.
            shared = min(self.step_count, other.step_count)
        self.count += other.count
        self.step_count += other.step_count - shared
        self.first_steps = sorted(steps)[:_LISTED_STEPS]
        self.last_step = max(self.last_step, other.last_step)

    def when(self) -> str:
        """For example "step 3", "steps 3-9" or "40 steps (10, 20, 30, ...)"."""
        steps = self.first_steps
        if self.step_count == 1:
            return f"step {steps[0]}"
        if self.step_count == self.last_step - steps[0] + 1:
            return f"steps {steps[0]}-{self.last_step}"
        listed = ", ".join(map(str, steps[:6]))
        if self.step_count <= 6:
            return f"steps {listed}"
        return f"{self.step_count} steps ({listed}, ...)"
