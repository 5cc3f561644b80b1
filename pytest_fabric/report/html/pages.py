"""Fills the templates."""

import base64
import hashlib
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from pytest_fabric import __version__
from pytest_fabric.text import printable, shortened

_FOLDER = Path(__file__).parent
_LONGEST_MESSAGE = 2000
_REORDERS_TEXT = re.compile("[\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Escapes control and bidirectional characters, so that a name can neither hide text nor reverse what follows."""
    return _REORDERS_TEXT.sub(lambda found: ascii(found[0])[1:-1], printable(text))


def _finalize(value: object) -> object:
    return value if hasattr(value, "__html__") else visible(str(value))


def fill(template: str, **values: object) -> bytes:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["brief"] = lambda text: shortened(text, _LONGEST_MESSAGE)
    style = (_FOLDER / "page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = environment.get_template(template)
    return page.render(style=Markup(style), style_sha256=digest, version=__version__, **values).encode()
