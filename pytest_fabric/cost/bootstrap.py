"""Simulates the total time of a job's steps, by a circular block bootstrap of the measured steps."""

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
    """Resamples step times in blocks of consecutive steps, so that bursts of slow steps stay together."""

    def __init__(self, seconds: Sequence[float]) -> None:
        steps = np.asarray(seconds, dtype=np.float64)
        self.mean = math.fsum(seconds) / len(steps)
        self._range = steps.min(), steps.max()
        self._centred = steps - self.mean if steps.min() < steps.max() else np.zeros_like(steps)
        wanted = max(len(steps) ** (1 / 3), _BLOCK_IN_CORRELATION_TIMES * _correlation_time(self._centred))
        self.block = min(math.ceil(wanted), len(steps) // _FEWEST_BLOCKS)
        self.drifts = self.block < wanted
        """Whether the measurement was too short to show how long its bursts of slow steps last."""

    def means(self, random: np.random.Generator) -> Values:
        """Draws a true mean step for each trial, from those that could have given this measurement.

        This uncertainty comes from the measurement, so it does not shrink as the job gets longer.
        """
        count = len(self._centred)
        # A variance that is estimated from few blocks is uncertain, so widen the errors as Student's t does.
        freedom = 1.5 * (count / self.block - 1)
        widening = np.sqrt(freedom / random.chisquare(freedom, TRIALS) / (1 - self.block / count))
        errors = self._deviations(count, random) / count * widening
        means: Values = np.clip(self.mean + errors - errors.mean(), *self._range)
        return means

    def totals(self, steps: int, means: Values | float, random: np.random.Generator) -> Values:
        """Returns, for each trial, the total time of that many steps with the trial's mean."""
        return float(steps) * np.clip(means + self._deviations(steps, random) / float(steps), *self._range)

    def _deviations(self, steps: int, random: np.random.Generator) -> Values:
        blocks, rest = divmod(steps, self.block)
        drawn = min(blocks, _MOST_DRAWS)
        total = self._draw(rest, 1, random)
        if drawn:
            # The deviation of a sum grows as the square root of its terms, so scale a few draws up to all the blocks.
            total += self._draw(self.block, drawn, random) * math.sqrt(blocks / drawn)
        return total

    def _draw(self, length: int, blocks: int, random: np.random.Generator) -> Values:
        count = len(self._centred)
        running = np.concatenate([[0.0], self._centred, self._centred[:length]]).cumsum()
        sums = running[length : length + count] - running[:count]
        drawn: Values = sums[random.integers(count, size=(blocks, TRIALS))].sum(axis=0)
        return drawn


def _correlation_time(centred: Values) -> float:
    """Returns how many correlated steps are worth one independent step, by Geyer's initial positive sequence."""
    count = len(centred)
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centred, 2 * count)) ** 2)[:count]
    if covariances[0] <= 0:
        return 0.0
    pairs = covariances[: count // 2 * 2].reshape(-1, 2).sum(axis=1) / covariances[0]
    return float(2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - 1)
