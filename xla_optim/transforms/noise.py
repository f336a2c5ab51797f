"""Random bits for stochastic rounding, from a hash of each element's index and the step."""

from xla_optim.ir.graph import Dims, Value, apply, iota, reinterpret, seed_from
from xla_optim.ir.primitives import Op
from xla_optim.rule import NewState, State
from xla_optim.transforms.base import Result, Transform, with_own_state

ROUNDING_STEP = "rounding_step"
_SCATTER = 0x61C88647  # Its multiples lie far apart, so elements do not share their counts.
_NEXT_STREAM = 0x2C9277B5  # A good multiplier for a congruential generator.


class Noise(Transform):
    """Serves `Trace.random_bits` to the transforms inside it, and keeps the count behind them."""

    entries = (ROUNDING_STEP,)
    keeps_idle_rows = True
    _counter: str | None = None  # The state that makes each step's noise new.

    def init(self, param: Value) -> NewState:
        state = self.inner.init(param)
        if not self.trace.needs_noise:
            return state
        # The rule's own count will do, but checkpoints with `rounding` set have a separate one.
        if not self.trace.asks_for_rounding and type(state.get("step")) is int:
            self._counter = "step"
            return state
        self._counter = ROUNDING_STEP
        return with_own_state(state, {ROUNDING_STEP: 0}, "rounding")

    def update(self, param: Value, grad: Value, state: State) -> Result:
        if self._counter is None:
            return self.inner.update(param, grad, state)
        step, index = state[self._counter], self.trace.index
        weight = reinterpret(param)

        def random_bits(dims: Dims, stream: int) -> Value:
            places = index if dims == index.node.dims else iota(dims)
            if self.trace.is_lean:
                bits = apply(Op.IADD, apply(Op.IMUL, places, _SCATTER), seed_from(step))
                # Or, under an optimizer that is made anew for each step, some weights would run.
                bits = _mix(apply(Op.IADD, bits, weight) if places is index else bits)
                for _ in range(stream):
                    bits = apply(Op.IMUL, bits, _NEXT_STREAM)
                return bits
            bits = _mix(apply(Op.XOR, _mix(places), seed_from(step)))
            return _mix(apply(Op.XOR, bits, stream)) if stream else bits

        self.trace.noise = random_bits
        param, new = self.inner.update(param, grad, state)
        return param, {**new, ROUNDING_STEP: step + 1} if self._counter == ROUNDING_STEP else new


def _mix(bits: Value) -> Value:
    """A bijection on 32-bit integers in which every input bit affects every output bit."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = apply(Op.IMUL, apply(Op.XOR, bits, apply(Op.SHR, bits, attr=shift)), multiplier)
    return apply(Op.XOR, bits, apply(Op.SHR, bits, attr=15))
