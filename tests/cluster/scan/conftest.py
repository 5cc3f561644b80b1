from itertools import count

import pytest

from tests.support.simulator.simulation import judge, measure


@pytest.fixture
def simulate(tmp_path):
    numbers = count()

    def simulate(model, thresholds, *, switches=False, automatic=False, lines=None):
        """Measures the model and judges its evidence file, as a replay would. `lines` truncates the file first."""
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        measure(model, thresholds, folder, switches=switches, automatic=automatic)
        written = (folder / "evidence.jsonl").read_text().splitlines(keepends=True)
        (folder / "evidence.jsonl").write_text("".join(written[:lines]))
        return judge(folder, automatic=automatic)

    return simulate
