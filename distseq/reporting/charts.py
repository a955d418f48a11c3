"""The geometry of a chart, which the template draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from distseq.reporting.curves import Curve

LEFT, RIGHT, TOP, BOTTOM = 50, 342, 10, 180  # of the plot, in a picture of 360 by 220
_TICKS, _MOST_DOTS, _LABEL_LETTERS = 6, 40, 44


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    pixels: tuple[int, int]
    ticks: dict[float, str]
    is_log: bool = False

    @staticmethod
    def over(values: Iterable[float], pixels: tuple[int, int], *, log: bool = False, whole: bool = False) -> Axis:
        low, high = min(listed := list(values)), max(listed)
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1) if log and low > 0 else range(0)
        if len(powers) > 1:
            ticks = {10.0**power: _short(10.0**power) for power in powers[:: len(powers) // _TICKS + 1]}
            return Axis(math.log10(low), math.log10(high), pixels, ticks, is_log=True)
        if high - low <= max(1e-5 * abs(high), 1e-100):
            margin = abs(high) or 1
            return Axis(low - margin, high + margin, pixels, {low: _short(low)})
        unit = 10.0 ** math.floor(math.log10((high - low) / _TICKS))
        gap = max(next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * _TICKS >= high - low), whole)
        counts = range(math.ceil(low / gap - 1e-6), math.floor(high / gap + 1e-6) + 1)
        return Axis(low, high, pixels, {gap * count: _short(gap * count) for count in counts})

    @staticmethod
    def of_names(names: Sequence[str], pixels: tuple[int, int]) -> Axis:
        """The value of a name is its place in the list."""
        named = list(enumerate(names))[:: len(names) // 12 + 1]
        room = _LABEL_LETTERS // len(named)
        ticks = {float(place): name if len(name) <= room else f"{name[: room - 1]}…" for place, name in named}
        return Axis(-0.5, len(names) - 0.5, pixels, ticks)

    def at(self, value: float) -> float:
        share = ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)
        start, stop = self.pixels
        return round(float(start + (stop - start) * (0.03 + 0.94 * share)), 1)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    tip: str


@dataclass(frozen=True)
class Series:
    name: str  # empty for one that the legend leaves out
    style: str
    line: str = ""
    band: str = ""
    dots: list[Dot] = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x: Axis
    y: Axis
    series: list[Series]


def line_chart(title: str, curves: Iterable[tuple[str, str, Curve]], *, from_zero: bool = False) -> Chart | None:
    """Of (name, style, curve). None if no curve has a point."""
    if not (filled := [(name, style, curve) for name, style, curve in curves if len(curve)]):
        return None
    heights = np.concatenate([bound for *_, curve in filled for bound in (curve.lows, curve.highs)])
    is_steep = heights.max() > 100 * np.median(heights)  # a spike or a wild start would flatten all the rest
    x = Axis.over(np.concatenate([curve.steps for *_, curve in filled]), (LEFT, RIGHT), whole=True)
    y = Axis.over([*heights, *[0] * from_zero], (BOTTOM, TOP), log=is_steep)

    def points(steps: np.ndarray, values: np.ndarray) -> str:
        return " ".join(f"{x.at(step)},{y.at(value)}" for step, value in zip(steps, values, strict=True))

    def drawn(name: str, style: str, curve: Curve) -> Series:
        steps, values = curve.steps, curve.values
        band = f"{points(steps, curve.highs)} {points(steps[::-1], curve.lows[::-1])}" if curve.is_merged else ""
        dotted = zip(steps, values, strict=True) if len(curve) <= _MOST_DOTS else ()
        dots = [Dot(x.at(step), y.at(value), f"step {step:,.0f}: {value:.5g}") for step, value in dotted]
        return Series(name, style, points(steps, values), band, dots)

    return Chart(title, "step", x, y, [drawn(*one) for one in filled])


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"
