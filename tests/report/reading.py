"""Makes pages, and reads them back as a person would: places in a plot are told by the labels on its axes."""

import html
import math
import re
from xml.etree import ElementTree

import pytest

from pytest_fabric.checks.units import DURATION, RATE, SIZE
from pytest_fabric.report.html.run_page import run_page
from tests.support.simulator.simulation import UnwrittenRecorder, judge, measure


def simulated(model, thresholds, folder):
    return judge(folder, measure(model, thresholds, folder, recorder=UnwrittenRecorder)).report


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


class Page:
    def __init__(self, content):
        self.markup = content.decode()
        self.text = words(self.markup.partition("</style>")[2])
        self.figures = [Picture(each) for each in re.findall("<figure>.*?</figure>", self.markup, re.DOTALL)]

    @classmethod
    def of(cls, report):
        return cls(run_page(report, pytest.fail))

    def part(self, start, end):
        return self.markup.partition(start)[2].partition(end)[0]

    @property
    def first_screen(self):
        return words(self.part("</head>", "</section>"))

    @property
    def rows(self):
        """Of the table of limits."""
        rows = re.findall("<tr.*?</tr>", self.part('<table id="limits">', "</table>"), re.DOTALL)
        return [[words(cell) for cell in re.findall("<t[dh].*?</t[dh]>", row)] for row in rows[1:]]

    def figure(self, title):
        [found] = [figure for figure in self.figures if title in figure.caption]
        return found


class Picture:
    def __init__(self, markup):
        self.caption = words(markup.partition("</figcaption>")[0])
        self._svg = ElementTree.fromstring(re.search("<svg.*?</svg>", markup, re.DOTALL)[0])

    def all(self, kind, tag=None):
        kinds = set(kind.split())
        return [each for each in self._svg if kinds <= set(each.get("class").split()) and tag in (None, each.tag)]

    def marks(self, outcome):
        return [
            tuple(map(float, re.match(r"M(\S+) ([\d.]+)", each.get("d")).groups()))
            for each in self.all(f"mark {outcome}")
        ]

    def cells(self, outcome):
        """The names of the row and the column of each mark."""
        return {(self._nearest("row", "y", y), self._nearest("column", "x", x)) for x, y in self.marks(outcome)}

    def _nearest(self, kind, axis, place):
        return min(self.all(kind), key=lambda label: abs(float(label.get(axis)) - place)).text

    def across(self, x):
        return self._value("across", "x", float(x))

    def up(self, y):
        return self._value("up", "y", float(y))

    def _value(self, kind, axis, place):
        ticks = [(float(each.get(axis)), _quantity(each.text)) for each in self.all(kind)]
        (start, low), (end, high) = ticks[0], ticks[-1]
        share = (place - start) / (end - start)
        is_log = "log scale" in self.all("title")[kind == "across"].text
        return low * math.pow(high / low, share) if is_log else low + (high - low) * share


def _quantity(label):
    for dimension in (DURATION, RATE, SIZE):
        if label.split()[-1] in dimension.units:
            return dimension.parse(label).value
    return float(label.replace(",", ""))
