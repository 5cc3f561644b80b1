"""Simulates the time that checkpoints and failures add to a job.

Failures come at random and at a constant rate, even during a checkpoint or a restart. Each loses the work since the
last checkpoint. Their number is drawn in one step, so a job with millions of them takes no longer to simulate.
"""

import math
from dataclasses import dataclass

import numpy as np

from pytest_fabric.analysis.statistics import Values

_DRAWN_SINGLY = 16
_LARGEST_EXPONENT = 300


@dataclass(frozen=True)
class FailureModel:
    """A cluster's failures and a job's checkpoints. Every field is in seconds."""

    mtbf: float
    interval: float
    checkpoint: float
    restart: float

    def expected(self, work: float) -> float:
        """Returns the mean time to finish that many seconds of work, by Daly's formula."""
        whole = float(self._checkpoints(np.array([work]))[0])
        attempts = whole * self._failures_per_success(self.interval + self.checkpoint) + self._failures_per_success(
            work - whole * self.interval
        )
        return self.mtbf * (1 + self._failures_per_success(self.restart)) * attempts

    def checkpointing(self, work: Values) -> Values:
        return self._checkpoints(work) * self.checkpoint

    def lost(self, work: Values, random: np.random.Generator) -> Values:
        """Returns, for each trial, the time spent on restarts and on work that had to be done again."""
        whole = self._checkpoints(work)
        early, lost_early = self._retry(whole, np.full_like(work, self.interval + self.checkpoint), random)
        late, lost_late = self._retry(np.ones_like(work), work - whole * self.interval, random)
        _, lost_restarting = self._retry(early + late, np.full_like(work, self.restart), random)
        return lost_early + lost_late + lost_restarting + (early + late) * self.restart

    def _checkpoints(self, work: Values) -> Values:
        """Counts the checkpoints, with none at the job's end. Rounding keeps a floating-point error from adding one."""
        count: Values = np.maximum(np.ceil(np.round(work / self.interval, 9)) - 1, 0)
        return count

    def _failures_per_success(self, length: float) -> float:
        """Returns the mean number of attempts that fail before one lasts that long."""
        return math.expm1(min(length / self.mtbf, _LARGEST_EXPONENT))

    def _retry(self, successes: Values, length: Values, random: np.random.Generator) -> tuple[Values, Values]:
        """Draws how many attempts fail before that many have lasted for `length`, and how long the failures ran."""
        exposure = np.clip(length / self.mtbf, 0, _LARGEST_EXPONENT)
        # This draws a negative binomial as a gamma-Poisson mixture, because numpy's own refuses zero successes.
        failed = random.poisson(np.minimum(random.gamma(successes) * np.expm1(exposure), 1e18)).astype(np.float64)
        singly = -np.log1p(random.random((_DRAWN_SINGLY, len(failed))) * np.expm1(-exposure))
        ran = (singly * (np.arange(_DRAWN_SINGLY)[:, None] < failed)).sum(axis=0)
        rest = np.maximum(failed - _DRAWN_SINGLY, 0)
        mean, variance = _truncated_moments(exposure)
        ran += np.maximum(rest * mean + np.sqrt(rest * variance) * random.standard_normal(len(failed)), 0)
        return failed, ran * self.mtbf


def _truncated_moments(limit: Values) -> tuple[Values, Values]:
    """Returns the mean and variance of a unit exponential, given that it is below the limit."""
    is_small = limit < 1e-3  # The exact formulas lose all precision there.
    safe = np.where(is_small, 1.0, limit)
    mean = np.where(is_small, limit / 2, 1 - safe / np.expm1(safe))
    variance = np.where(is_small, limit**2 / 12, 1 - (safe / (2 * np.sinh(safe / 2))) ** 2)
    return mean, variance
