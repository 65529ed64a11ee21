"""Learns what work costs on this device from the steps that run."""

from vl_engine.models.config import ModelConfig
from vl_engine.planning.floors import decode_seconds, encoder_flops, prefill_flops, step_growth
from vl_engine.planning.gpus import Gpu
from vl_engine.protocol.stats import Rates, growth
from vl_engine.scheduler.drafts.proposer import StepCost

# Only first guesses: the warm-up's timings, or else the first few steps, replace them.
_SOME_GPU = Gpu(memory=0, bandwidth=1.5e12, flops=300e12)
_SOME_CPU = Gpu(memory=0, bandwidth=10e9, flops=100e9)
_LAUNCH_S = 1e-3
_SLOWEST_LEARNING = 0.1
# The device's wait for the host before a step with drafts: a first guess for each sequence, and the step's own share.
_WAIT_S, _STEP_AS_SEQUENCES = 5e-5, 8
_FORGETTING = 0.002


class LinearCost:
    """Fits seconds = sum(rate * amount) by correcting each rate in proportion to its part in the prediction.

    Corrections multiply, so a rate stays positive, and one slow step moves it only a little.
    """

    def __init__(self, *rates: float) -> None:
        self.rates = list(rates)
        self._evidence = [0.0] * len(rates)

    def observe(self, seconds: float, *amounts: float) -> None:
        parts = [rate * amount for rate, amount in zip(self.rates, amounts, strict=True)]
        predicted = sum(parts)
        for index, part in enumerate(parts):
            pace = max(1 / (1 + self._evidence[index]), _SLOWEST_LEARNING)
            self.rates[index] *= (max(seconds, 1e-6) / predicted) ** (pace * part / predicted)
            self._evidence[index] += part / predicted


class DecoderCost(LinearCost):
    """The rates of a step, of a prompt token, of a decode, and of the weights that further tokens read."""

    def __init__(self, *rates: float, growth_rate: float) -> None:
        super().__init__(*rates)
        self.growth_rate = growth_rate

    def observe(self, seconds: float, *amounts: float) -> None:
        """The amounts are those of the first three."""
        _, prefill_tokens, decode_tokens = amounts
        super().observe(seconds, *amounts, growth(max(prefill_tokens + decode_tokens, 1), self.growth_rate))


class RateEstimator:
    def __init__(self, config: ModelConfig, on_gpu: bool, ranks: int, overlap: bool = False) -> None:
        self._wait_s = self._first_wait_s = _WAIT_S if overlap else 0.0  # without overlap every step waits
        device, sample = _SOME_GPU if on_gpu else _SOME_CPU, config.vision.grid(1, config.vision.frame_size(32, 32))
        token_s = prefill_flops(config, sample.tokens) / sample.tokens / device.flops / ranks
        step_s = _LAUNCH_S + decode_seconds(config, device, ranks)
        growth_s, self._growth_rate = step_growth(config, device, ranks)
        self._growth_steps = growth_s / step_s
        self.start_from(step_s, token_s, encoder_flops(config, sample) / sample.patches / device.flops)

    def start_from(self, step_s: float, prefill_token_s: float, patch_s: float) -> None:
        decode_token_s = 2 * prefill_token_s + step_s / 100
        self.decoder = DecoderCost(
            step_s, prefill_token_s, decode_token_s, self._growth_steps * step_s, growth_rate=self._growth_rate
        )
        self.encoder = LinearCost(_LAUNCH_S, patch_s)

    def observe_wait(self, seconds: float | None, sequences: int) -> None:
        """None if the step did not wait. One long pause counts for little and is forgotten, or drafts would end."""
        if seconds is None:
            self._wait_s += _FORGETTING * (min(self._first_wait_s, self._wait_s) - self._wait_s)
        else:
            each_s = min(seconds / (_STEP_AS_SEQUENCES + sequences), 3 * self._wait_s)
            self._wait_s += _SLOWEST_LEARNING * (each_s - self._wait_s)

    def step_cost(self, sequences: int) -> StepCost:
        step_s, _, decode_token_s, growth_s = self.decoder.rates
        wait_s = self._wait_s * (_STEP_AS_SEQUENCES + sequences)
        return StepCost(step_s, decode_token_s, wait_s, growth_s, self._growth_rate)

    @property
    def rates(self) -> Rates:
        step_s, prefill_token_s, decode_token_s, growth_s = self.decoder.rates
        return Rates(step_s, self.encoder.rates[1], prefill_token_s, decode_token_s, growth_s, self._growth_rate)
