"""A chart over the period, as SVG for a page.

A plotting library would put NumPy on every hypervisor.
"""

import itertools
import math
from typing import Iterator, List, NamedTuple, Sequence, Tuple

from lxml import builder
from lxml import etree

from nova_priority.report import curves
from nova_priority.report import history
from nova_priority.report import words

E = builder.E

_WIDTH, _HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 500, 10, 194
_MOST_TICKS = 7
_HOUR, _DAY = 3600, 86400
_TICK_SECONDS = (60, 300, 900, 1800, _HOUR, 2 * _HOUR, 4 * _HOUR, 12 * _HOUR)

# A window's number, and the lower and the upper edge of a layer in it.
_Span = Tuple[int, float, float]


class Layer(NamedTuple):
    label: str
    colour: str
    values: curves.Curve
    #: Otherwise it is an area, on top of the areas before it.
    is_line: bool = False

    @property
    def has_data(self) -> bool:
        return any(value is not None for value in self.values)


def draw(
    title: str, period: history.Period, layers: Sequence[Layer]
) -> etree._Element:
    """A window without data stays empty."""
    stacked = list(_stack(layers, period.windows))
    peak = max(upper for spans in stacked for _, _, upper in spans)
    levels = _levels(peak)

    def x(window: float) -> str:
        return f'{_LEFT + (_RIGHT - _LEFT) * window / period.windows:.1f}'

    def y(value: float) -> str:
        return f'{_BOTTOM - (_BOTTOM - _TOP) * value / levels[-1]:.1f}'

    def edge(spans: Sequence[_Span], side: int) -> List[str]:
        return [f'{x(s[0] + n)},{y(s[side])}' for s in spans for n in (0, 1)]

    svg = E.svg(E.title(title), viewBox=f'0 0 {_WIDTH} {_HEIGHT}', role='img')
    for level in levels:
        height = y(level)
        svg.append(E.path(d=f'M{_LEFT},{height}H{_RIGHT}'))
        label = E.text(f'{level:,g}', x=str(_LEFT - 6), y=height, dy='4')
        label.set('text-anchor', 'end')
        svg.append(label)
    for when, text in _ticks(period):
        place = x((when - period.since) / period.seconds * period.windows)
        svg.append(E.path(d=f'M{place},{_BOTTOM}v5'))
        svg.append(E.text(text, x=place, y=str(_BOTTOM + 19)))
    for layer, spans in zip(layers, stacked):
        for run in _runs(spans):
            upper = edge(run, 2)
            if layer.is_line:
                shape = E.polyline(points=' '.join(upper), stroke=layer.colour)
            else:
                outline = ' '.join(upper + edge(run, 1)[::-1])
                shape = E.polygon(points=outline, fill=layer.colour)
            svg.append(shape)
    return svg


def _stack(layers: Sequence[Layer], windows: int) -> Iterator[List[_Span]]:
    heights = [0.0] * windows
    for layer in layers:
        spans = []
        for number, value in enumerate(layer.values):
            if value is not None:
                base = 0.0 if layer.is_line else heights[number]
                spans.append((number, base, base + value))
                if not layer.is_line:
                    heights[number] += value
        yield spans


def _runs(spans: Sequence[_Span]) -> Iterator[List[_Span]]:
    """Cut at each gap."""
    for _, run in itertools.groupby(
        enumerate(spans), lambda pair: pair[1][0] - pair[0]
    ):
        yield [span for _, span in run]


def _levels(peak: float) -> List[float]:
    """Return some round values, from zero to above the peak."""
    peak = max(peak, 0.01) if peak else 1
    power = 10.0 ** math.floor(math.log10(peak / 4))
    step = next(n * power for n in (1, 2, 5, 10) if peak < 5 * n * power)
    return [n * step for n in range(math.floor(peak / step) + 2)]


def _ticks(period: history.Period) -> Iterator[Tuple[int, str]]:
    least = period.seconds / _MOST_TICKS
    whole_days = math.ceil(least / _DAY) * _DAY
    step = next((n for n in _TICK_SECONDS if n >= least), whole_days)
    for when in range(period.since + -period.since % step, period.until, step):
        at = words.moment(when)
        yield when, f'{at:%H:%M}' if when % _DAY else f'{at.day} {at:%b}'
