"""The stopping rule: take samples until every limit is decided."""

import math
from collections.abc import Sequence

from pytest_fabric.analysis.criteria import Criterion
from pytest_fabric.evidence.index import Series, slowest_of

MAX_SAMPLES = 2_000_000
"""The most samples of one flow. It keeps an undecidable check on a fast operation from filling the disk."""


class StoppingRule:
    """Decides how many more samples to take of series that are sampled together.

    The first look comes when every criterion has its minimum samples and duration. Another follows each time the
    samples have doubled, until no limit is undecided. `coupled` flows start each sample at the same moment.
    """

    def __init__(
        self, series: Sequence[Series], criteria: Sequence[Criterion], *, look: int = 1, coupled: bool = False
    ) -> None:
        self._series, self._criteria, self._coupled = series, criteria, coupled
        self._target = max(criterion.first_look for criterion in criteria)
        self._duration = max(criterion.min_duration for criterion in criteria)
        self._is_decided = False
        self.look = look
        self.has_looked = False

    def wanted(self) -> int:
        """Returns how many more samples the next look needs, or 0 when sampling is over. Takes a look if one is due."""
        count, window = len(self._series[0].seconds), min(series.window for series in self._series)
        wanted = self._target - count
        if count and window < self._duration:
            wanted = max(wanted, math.ceil((self._duration - window) * count / window))
        if wanted <= 0 and not self._is_decided:
            self._take_a_look()
            self._target, wanted = 2 * count, count
        return 0 if self._is_decided else min(wanted, MAX_SAMPLES - count)

    def _take_a_look(self) -> None:
        judged = [*self._series, slowest_of(self._series)] if self._coupled else self._series
        outcomes = [{criterion.assess(series).outcome for series in judged} for criterion in self._criteria]
        # One failed flow fails a coupled set, so there is no reason to wait for its undecided flows.
        self._is_decided = all("inconclusive" not in each or (self._coupled and "fail" in each) for each in outcomes)
        self.look, self.has_looked = self.look + 1, True
