import pytest

from pytest_fabric.checks.units import DURATION, RATE, SIZE, format_duration, size_label


@pytest.mark.parametrize(
    ("dimension", "text", "value"),
    [
        (RATE, "335 GB/s", 335e9),
        (RATE, "400 Gb/s", 50e9),
        (RATE, "400Gbps", 50e9),
        (RATE, "400 Gbit/s", 50e9),
        (RATE, "400 Gb/sec", 50e9),
        (RATE, "0.1 TB/s", 100e9),
        (RATE, "1 GiB/s", 2**30),
        (RATE, "1.5e3 MB/s", 1.5e9),
        (RATE, "48\N{NO-BREAK SPACE}GB/s", 48e9),
        (SIZE, "8 B", 8),
        (SIZE, "8 GiB", 2**33),
        (SIZE, "8GB", 8e9),
        (SIZE, ".5 KiB", 512),
        (DURATION, "120 us", 120e-6),
        (DURATION, "120 \N{MICRO SIGN}s", 120e-6),
        (DURATION, "120\N{GREEK SMALL LETTER MU}s", 120e-6),
        (DURATION, "450 ms", 0.45),
        (DURATION, "1.5 h", 5400),
        (DURATION, "2 d", 172_800),
        (DURATION, "1 week", 604_800),
    ],
)
def test_values_are_in_base_units(dimension, text, value):
    assert dimension.parse(text).value == value


@pytest.mark.parametrize(
    ("dimension", "text", "advice"),
    [
        (RATE, "335", "`335 GB/s` for bytes or `335 Gb/s` for bits"),
        (RATE, "335 gb/s", "`335 GB/s` for bytes or `335 Gb/s` for bits"),
        (RATE, "400G", "`400 GB/s` for bytes or `400 Gb/s` for bits"),
        (RATE, "335 GB", "not a unit for a bandwidth"),
        (RATE, "1,5 GB/s", "`1.5 GB/s` or `15 GB/s`"),
        (RATE, "1 500 GB/s", "is not a bandwidth"),
        (RATE, "0 GB/s", "greater than zero"),
        (RATE, "-1 GB/s", "greater than zero"),
        (RATE, "nan GB/s", "is not a bandwidth"),
        (DURATION, "inf s", "is not a duration"),
        (DURATION, "1e999 s", "is not a duration"),
        (DURATION, "5 m", "`5 min`"),
        (SIZE, "8G", "`8 GiB`"),
        (SIZE, "8 Gb", "`8 GiB`"),
    ],
)
def test_a_refusal_says_what_to_write(dimension, text, advice):
    with pytest.raises(ValueError, match=advice):
        dimension.parse(text)


def test_figures_are_shown_in_the_limits_kind_of_unit():
    assert RATE.parse("300 Gbps").dimension.format(41.25e9) == "330 Gb/s"
    assert RATE.parse("40 GB/s").dimension.format(41.25e9) == "41.25 GB/s"
    assert format_duration(0.00012345) == "123.5 us"


def test_size_labels_are_exact():
    assert [size_label(size) for size in (8, 2**20, 1536, 10**9, 1028)] == ["8B", "1MiB", "1536B", "1GB", "1028B"]
