import pytest

from pytest_fabric.cost.job import load_job
from pytest_fabric.cost.quantities import Work, read_money, read_work
from pytest_fabric.errors import InputError

HEAD = "check: train\nwork: 1k steps\nruns:\n  a:\n"
PRICED = HEAD + "    gpu_hour: $2\n"


@pytest.mark.parametrize(
    ("text", "value", "currency"),
    [
        *((text, 2.1, "USD") for text in ("$2.10", "2.10 USD", "usd 2.1", "US$2.10", "2.10$", "$2.10 USD")),
        *((text, 2.1, "EUR") for text in ("€2.10", "2.10\N{NO-BREAK SPACE}€", "2.10EUR")),
        ("$2.10 CAD", 2.1, "CAD"),
        ("£1,200.50", 1200.5, "GBP"),
        ("12 000 SEK", 12000, "SEK"),
        ("0", 0, None),
    ],
)
def test_prices(text, value, currency):
    price = read_money(text)
    assert (price.value, price.currency) == (value, currency)


@pytest.mark.parametrize("text", ["2B tokens", "2e9 tokens", "2 billion tokens", "2,000,000,000 tokens", "2000M token"])
def test_amounts_of_work(text):
    assert read_work(text) == Work(2 * 10**9, "tokens")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "It needs `check`, `work` and `runs`"),
        ("- a", 1, "expected a mapping"),
        ("work: 1 step\nruns: {a: {gpu_hour: $1}}", 1, "needs the key `check`"),
        ("check: a\nwork: 1 step\nruns: {}", 3, "needs an entry for each run"),
        (PRICED + "version: 2", 6, "upgrade"),
        (PRICED + "dedline: 12 h", 6, "Did you mean `deadline`?"),
        (PRICED + "deadline: 12", 6, "has no unit"),
        (PRICED + "deadline: 0 h", 6, "must be from 1 s"),
        (PRICED.replace("1k steps", "1000"), 2, "`1000 steps` or `1000 tokens`"),
        (PRICED.replace("1k steps", "1.5 steps"), 2, "whole number"),
        (HEAD + "    gpu_hour: 2.10", 5, "has no currency"),
        (HEAD + "    gpu_hour: 2,10 €", 5, "has a comma"),
        (HEAD + "    gpu_hour: $1,200", 5, "has a comma"),
        (HEAD + "    gpu_hour: -$2", 5, "out of range"),
        (HEAD + "    gpu_hour: $0", 5, "above zero"),
        (HEAD + "    gpu_hour: $2/h", 5, "is not a price"),
        (HEAD + "    gpu_hour: $2 EUR", 5, "two currencies"),
        (HEAD + "    setup: 1 h", 4, "either `gpu_hour` or `node_hour`"),
        (PRICED + "    node_hour: $16", 4, "not both"),
        (PRICED + "    gpu_hour: $3", 6, "duplicate key"),
        (PRICED + "    egress: {size: 1 TB}", 6, "both `size` and `per_gb`"),
        (PRICED + "    storage: {size: 1 TB, per_gb: $1}", 6, "Did you mean `per_gb_month`?"),
        (PRICED + "    failures: {mtbf: 2 days, restart: 1 min}", 6, "needs the key `checkpoint_interval`"),
        (PRICED + "    egress: €5", 6, "Different currencies cannot be compared"),
        (PRICED + "  b:\n    node_hour: 9 CHF", 7, "is in CHF, and the first hourly price is in USD"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, line, cause):
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError) as raised:
        load_job(tmp_path / "job.yaml")
    assert f"job.yaml:{line}: " in str(raised.value)
    assert cause in str(raised.value)


def test_a_folder_in_place_of_the_file(tmp_path):
    with pytest.raises(InputError, match="Name a YAML job file"):
        load_job(tmp_path)
