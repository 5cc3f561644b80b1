"""Where the shipped suites and profiles are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_HOME = _PACKAGE if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent

SUITES = _HOME / "suites"
PROFILES = _HOME / "thresholds"
