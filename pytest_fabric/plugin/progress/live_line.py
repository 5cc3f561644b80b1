"""The live form of the progress: one line below pytest's cursor. Only this module imports rich.

rich's own Live would take over the cursor's line, which holds pytest's dots.
"""

import io
import os
import sys
from contextlib import suppress

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pytest_fabric.plugin.progress.display import time_left
from pytest_fabric.plugin.progress.status import Status
from pytest_fabric.text import printable

_MAKE_ROOM = "\x1bD\x1b[A"
"""Moves the cursor down and up again in the same column, which scrolls if it is on the last line."""
_VISIT_NEXT_LINE = "\x1b7\x1b[B\r\x1b[J{}\x1b8"
_BAR_WIDTH, _NARROWEST_WITH_BAR, _USUAL_WIDTH = 16, 90, 80


class LiveLine:
    def __init__(self, descriptor: int, *, has_colour: bool) -> None:
        self._descriptor, self._has_colour = descriptor, has_colour
        self._can_draw_bar = has_colour and (sys.stdout.encoding or "").lower().startswith("utf")
        self._is_shown = False

    def show(self, status: Status, is_mid_line: bool) -> str:
        self._is_shown = True
        return _MAKE_ROOM + _VISIT_NEXT_LINE.format(self._render(status))

    def clear(self) -> str:
        was_shown, self._is_shown = self._is_shown, False
        return _VISIT_NEXT_LINE.format("") if was_shown else ""

    def _render(self, status: Status) -> str:
        columns = 0
        with suppress(OSError):
            columns = os.get_terminal_size(self._descriptor).columns
        width = (columns or _USUAL_WIDTH) - 1  # A full line would wrap.
        bar = ProgressBar(status.elapsed + status.left, status.elapsed, width=_BAR_WIDTH, pulse=False)
        bars = [bar] if self._can_draw_bar and width >= _NARROWEST_WITH_BAR else []
        # On a narrow screen, the phase's name is cut first.
        name, comma, place = printable(status.doing).partition(", ")
        tail = f"{comma}{place}; {time_left(status)}"
        text = Text(name, style="bold")
        text.truncate(max(0, width - len(tail) - (_BAR_WIDTH + 1) * len(bars)), overflow="crop")
        grid = Table.grid(padding=(0, 1))
        grid.add_row(*bars, Text.assemble(text, tail, no_wrap=True, overflow="crop"))
        written = io.StringIO()
        Console(
            file=written, width=width, force_terminal=True, color_system="standard" if self._has_colour else None
        ).print(grid)
        return written.getvalue().partition("\n")[0]
