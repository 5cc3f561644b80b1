"""The stopping rule: take samples until every limit is decided."""

import math
from collections.abc import Sequence

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.evidence.index import Series, slowest_of

MAX_SAMPLES = 2_000_000
"""A flow that has this many samples gets no further look, so an undecidable check cannot fill the disk."""


class StoppingRule:
    """Decides how many more samples to take of series that are sampled together.

    The first look comes when every criterion has its planned samples and duration. Another follows each time the
    samples have doubled, until no limit is undecided. `coupled` flows start each sample at the same moment.
    """

    def __init__(
        self, series: Sequence[Series], criteria: Sequence[Criterion], *, look: int = 1, coupled: bool = False
    ) -> None:
        self._series, self._criteria, self._coupled = series, criteria, coupled
        self._target = max(criterion.planned_samples for criterion in criteria)
        self._duration = max(criterion.min_duration for criterion in criteria)
        self._is_decided = False
        self.look = look
        self.has_looked = False

    def wanted(self) -> int:
        """Returns how many more samples the next look needs, or 0 when sampling is over. Takes a look if one is due."""
        count = self._series[0].count
        wanted = self.shortfall(count, min(series.window for series in self._series))
        if wanted <= 0 and not self._is_decided:
            self._take_a_look()
            self._target, wanted = 2 * count, count
        return 0 if self._is_decided else max(0, min(wanted, MAX_SAMPLES - count))

    def shortfall(self, count: int, window: float) -> int:
        """Returns how many samples the next look lacks, if there are `count` that add up to `window` seconds."""
        lacking = self._target - count
        if count and window < self._duration:
            return max(lacking, math.ceil((self._duration - window) * count / window))
        return lacking

    def _take_a_look(self) -> None:
        judged = [*self._series, slowest_of(self._series)] if self._coupled else self._series
        outcomes = [{criterion.assess(series).outcome for series in judged} for criterion in self._criteria]
        # One failed flow fails a coupled set, so there is no reason to wait for its undecided flows.
        self._is_decided = all("inconclusive" not in each or (self._coupled and "fail" in each) for each in outcomes)
        self.look, self.has_looked = self.look + 1, True
