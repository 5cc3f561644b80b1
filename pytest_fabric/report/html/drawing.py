"""Builds inline SVG. Shapes get a CSS class, and page.css says how each class looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from pytest_fabric.analysis.outcomes import Outcome
from pytest_fabric.judge.rehearsal import NOT_JUDGED
from pytest_fabric.judge.results import Result
from pytest_fabric.report.html.pages import visible

LETTER = 6.6
"""The approximate width of one letter of a label, in pixels."""
OUTCOME_WORDS = {
    "pass": "met",
    "fail": "missed",
    "inconclusive": "undecided",
    "error": "not measured",
    NOT_JUDGED: "not judged",
}


class Drawing:
    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        size = {"width": f"{width:.0f}", "height": f"{height:.0f}", "viewBox": f"0 0 {width:.0f} {height:.0f}"}
        self.root = Element("svg", size)

    def __html__(self) -> str:
        return tostring(self.root, encoding="unicode")

    def add(self, tag: str, kind: str, tip: str = "", **attributes: float | str) -> Element:
        written = {name: each if isinstance(each, str) else f"{each:.1f}" for name, each in attributes.items()}
        element = SubElement(self.root, tag, {"class": kind} | written)
        if tip:
            SubElement(element, "title").text = visible(tip)
        return element

    def line(self, kind: str, x1: float, y1: float, x2: float, y2: float, tip: str = "") -> None:
        self.add("line", kind, tip, x1=x1, y1=y1, x2=x2, y2=y2)

    def box(self, kind: str, x: float, y: float, width: float, height: float, tip: str = "") -> None:
        self.add("rect", kind, tip, x=x, y=y, width=width, height=height)

    def text(self, kind: str, x: float, y: float, text: str, *, upright: bool = False) -> None:
        element = self.add("text", kind, x=x, y=y)
        element.text = visible(text)
        if upright:
            element.set("transform", f"rotate(-90 {x:.1f} {y:.1f})")

    def mark(self, outcome: Outcome, x: float, y: float, reach: float, tip: str = "") -> None:
        """Draws the marker for an outcome. Each has its own shape, so that none depends on colour."""
        r, across = f"{reach:.1f}", f"{2 * reach:.1f}"
        shape = {
            "pass": f"m-{r} 0a{r} {r} 0 1 0 {across} 0a{r} {r} 0 1 0-{across} 0",
            "fail": f"m-{r}-{r}l{across} {across}m0-{across}l-{across} {across}",
            "inconclusive": f"m0-{r}l{r} {across}h-{across}z",
            "error": f"m-{r} {r}l{across}-{across}",
        }[outcome]
        self.add("path", f"mark {outcome}", tip, d=f"M{x:.1f} {y:.1f}{shape}")


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    drawing: Drawing
    legend: Sequence[tuple[Drawing, str]] = ()
    results: Sequence[Result] = ()
    """The results that the picture illustrates."""

    def __post_init__(self) -> None:
        self.drawing.root.attrib |= {"role": "img", "aria-label": visible(self.title)}


def line_key(kind: str, meaning: str) -> tuple[Drawing, str]:
    key = Drawing(22, 14)
    key.line(kind, 0, 7, 22, 7)
    return key, meaning


def mark_key(outcome: Outcome, meaning: str = "") -> tuple[Drawing, str]:
    key = Drawing(14, 14)
    key.mark(outcome, 7, 7, 4)
    return key, meaning or OUTCOME_WORDS[outcome]


def abridged(name: str, letters: int) -> str:
    """Shortens a name by cutting out its middle, because host names differ at either end."""
    name = visible(name)
    head = (letters - 1) // 2
    return name if len(name) <= letters else f"{name[:head]}\N{HORIZONTAL ELLIPSIS}{name[head + 1 - letters :]}"
