"""How long a job's steps take in all, by a circular block bootstrap of the measured ones."""

import math
from collections.abc import Sequence

import numpy as np

from pytest_fabric.analysis.statistics import Values

TRIALS = 20_000
FEWEST_STEPS = 10
_FEWEST_BLOCKS = 4
_MOST_DRAWS = 64
_BLOCK_IN_CORRELATION_TIMES = 4


class Bootstrap:
    def __init__(self, seconds: Sequence[float]) -> None:
        steps = np.asarray(seconds, dtype=np.float64)
        self.mean = math.fsum(seconds) / len(steps)
        self._range = steps.min(), steps.max()
        self._centred = steps - self.mean if steps.min() < steps.max() else np.zeros_like(steps)
        wanted = max(len(steps) ** (1 / 3), _BLOCK_IN_CORRELATION_TIMES * _correlation_time(self._centred))
        self.block = min(math.ceil(wanted), len(steps) // _FEWEST_BLOCKS)
        self.drifts = self.block < wanted
        """Whether the measurement was too short to show how long its slow spells last."""

    def means(self, random: np.random.Generator) -> Values:
        """For each trial, a mean step that could have given this measurement. No job averages this out."""
        count = len(self._centred)
        # Few blocks show their own spread poorly, so widen it as Student's t does.
        freedom = 1.5 * (count / self.block - 1)
        widening = np.sqrt(freedom / random.chisquare(freedom, TRIALS) / (1 - self.block / count))
        errors = self._deviations(count, random) / count * widening
        means: Values = np.clip(self.mean + errors - errors.mean(), *self._range)
        return means

    def totals(self, steps: int, means: Values | float, random: np.random.Generator) -> Values:
        """For each trial, the sum of that many steps around its mean."""
        return float(steps) * np.clip(means + self._deviations(steps, random) / float(steps), *self._range)

    def _deviations(self, steps: int, random: np.random.Generator) -> Values:
        blocks, rest = divmod(steps, self.block)
        drawn = min(blocks, _MOST_DRAWS)
        total = self._draw(rest, 1, random)
        if drawn:
            # A sum of independent blocks spreads as the root of their number, so a few can stand for millions.
            total += self._draw(self.block, drawn, random) * math.sqrt(blocks / drawn)
        return total

    def _draw(self, length: int, blocks: int, random: np.random.Generator) -> Values:
        count = len(self._centred)
        running = np.concatenate([[0.0], self._centred, self._centred[:length]]).cumsum()
        sums = running[length : length + count] - running[:count]
        drawn: Values = sums[random.integers(count, size=(blocks, TRIALS))].sum(axis=0)
        return drawn


def _correlation_time(centred: Values) -> float:
    """How many steps carry as much news as one independent step, by Geyer's initial positive sequence."""
    count = len(centred)
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centred, 2 * count)) ** 2)[:count]
    if covariances[0] <= 0:
        return 0.0
    pairs = covariances[: count // 2 * 2].reshape(-1, 2).sum(axis=1) / covariances[0]
    return float(2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - 1)
