"""Computes the coordinates of the SVG charts and maps that the templates render."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

# Sizes are in SVG user units, and match the `viewBox` attributes in the templates.
CHART_WIDTH = 460
CHART_HEIGHT = 220
MARGIN_LEFT = 62
MARGIN_RIGHT = 14
MARGIN_TOP = 10
MARGIN_BOTTOM = 24
PLOT_PADDING_LEFT = 8
TICK_LABEL_OFFSET = 6
MAP_SIZE = 400

MAX_CHART_DAYS = 90
TARGET_TICK_INTERVALS = 4
MAP_PADDING_FACTOR = 1.15
MIN_MAP_SPAN_DEGREES = 0.005
KM_PER_DEGREE = 111.2

XValue = float | date


class ChartPoint(NamedTuple):
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    """A line chart in SVG coordinates."""

    title: str
    lines: dict[str, list[ChartPoint]]
    ranges: list[tuple[float, float, float]]  # error bars: x, and the y of the lower and upper bounds
    x_ticks: list[ChartPoint]
    y_ticks: list[ChartPoint]
    zero_y: float


def _to_number(x: XValue) -> float:
    return x.toordinal() if isinstance(x, date) else x


def _get_resolution(format_spec: str) -> float:
    """Return the smallest difference that a fixed-point or percentage `format_spec` shows, or 0 for any other."""
    match = re.search(r"\.(\d)([f%])$", format_spec)
    return 10 ** -(int(match[1]) + (2 if match[2] == "%" else 0)) if match else 0


def _compute_ticks(min_value: float, max_value: float, resolution: float) -> list[float]:
    """Return at least two ticks that cover the range, spaced by 1, 2 or 5 times a power of ten, from `resolution`."""
    min_step = max((max_value - min_value) / TARGET_TICK_INTERVALS, resolution) or 1
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
    first_index = math.floor(min_value / step)
    last_index = max(first_index + 1, math.ceil(max_value / step))
    return [step * index for index in range(first_index, last_index + 1)]


def build_chart(
    title: str,
    series: Mapping[str, Mapping[Any, float]],
    format_spec: str = "g",
    intervals: Sequence[tuple[XValue, float, float | None]] = (),
    x_name: str = "",
    min_y_limit: float = 0,
) -> Chart | None:
    """Lay out a line chart, or return None if `series` has no points.

    Args:
        title: The chart's title.
        series: The points of each line by name, as a mapping from x, a number or a date, to y.
        format_spec: The format specification for y values.
        intervals: Error bars as x, lower bound and upper bound. An upper bound of None extends to the top.
        x_name: The prefix of a numeric x value in labels.
        min_y_limit: A value that the y axis reaches, however small the points are.
    """
    series = {name: points for name, points in series.items() if points}
    if not series:
        return None
    x_values = sorted({x for points in series.values() for x in points})
    y_values = [0, min_y_limit, *(y for points in series.values() for y in points.values())]
    y_values += [bound for _, *bounds in intervals for bound in bounds if bound is not None]
    ticks = _compute_ticks(min(y_values), max(y_values), _get_resolution(format_spec))
    x_min = _to_number(x_values[0])
    x_span = _to_number(x_values[-1]) - x_min
    plot_width = CHART_WIDTH - MARGIN_LEFT - MARGIN_RIGHT - PLOT_PADDING_LEFT
    plot_height = CHART_HEIGHT - MARGIN_TOP - MARGIN_BOTTOM

    def scale_x(x: XValue) -> float:
        fraction = (_to_number(x) - x_min) / x_span if x_span else 0.5
        return round(MARGIN_LEFT + PLOT_PADDING_LEFT + plot_width * fraction, 1)

    def scale_y(y: float) -> float:
        return round(MARGIN_TOP + plot_height * (ticks[-1] - y) / (ticks[-1] - ticks[0]), 1)

    def format_x(x: XValue) -> str:
        return f"{x:%b} {x.day}" if isinstance(x, date) else f"{x_name} {x:,.0f}"

    lines = {
        name: [
            ChartPoint(scale_x(x), scale_y(y), f"{name}, {format_x(x)}: {y:{format_spec}}")
            for x, y in sorted(points.items())
        ]
        for name, points in series.items()
    }
    error_bars = [
        (scale_x(x), scale_y(lower), scale_y(ticks[-1] if upper is None else upper)) for x, lower, upper in intervals
    ]
    middle_x = x_values[len(x_values) // 2]
    is_centered = abs(scale_x(middle_x) - (scale_x(x_values[0]) + scale_x(x_values[-1])) / 2) < plot_width / 8
    labeled_x_values = dict.fromkeys((x_values[0], middle_x if is_centered else x_values[0], x_values[-1]))
    x_ticks = [ChartPoint(scale_x(x), CHART_HEIGHT - TICK_LABEL_OFFSET, format_x(x)) for x in labeled_x_values]
    y_ticks = [ChartPoint(MARGIN_LEFT - TICK_LABEL_OFFSET, scale_y(y), format(y, format_spec)) for y in ticks]
    return Chart(title, lines, error_bars, x_ticks, y_ticks, scale_y(0))


def project_onto_map(layers: Mapping[str, Sequence[Mapping[str, Any]]]) -> tuple[dict[str, list[ChartPoint]], float]:
    """Return the map points of each layer's places, and the width of the map in km.

    The projection is equirectangular, with north up and the same scale on both axes. Places without coordinates, and
    layers with only such places, are omitted.
    """
    located_layers = {
        name: [place for place in places if None not in (place["lat"], place["lon"])] for name, places in layers.items()
    }
    all_places = [place for places in located_layers.values() for place in places]
    if not all_places:
        return {}, 0
    latitudes = [place["lat"] for place in all_places]
    longitudes = [place["lon"] for place in all_places]
    center_latitude = (min(latitudes) + max(latitudes)) / 2
    center_longitude = (min(longitudes) + max(longitudes)) / 2
    longitude_scale = math.cos(math.radians(center_latitude))
    latitude_span = max(latitudes) - min(latitudes)
    longitude_span = (max(longitudes) - min(longitudes)) * longitude_scale
    span_degrees = MAP_PADDING_FACTOR * max(latitude_span, longitude_span, MIN_MAP_SPAN_DEGREES)

    def project_place(place: Mapping[str, Any]) -> ChartPoint:
        x_offset = (place["lon"] - center_longitude) * longitude_scale
        y_offset = center_latitude - place["lat"]
        x = round(MAP_SIZE * (0.5 + x_offset / span_degrees), 1)
        y = round(MAP_SIZE * (0.5 + y_offset / span_degrees), 1)
        return ChartPoint(x, y, place["name"] or place["place_id"])

    points_by_layer = {name: list(map(project_place, places)) for name, places in located_layers.items() if places}
    return points_by_layer, span_degrees * KM_PER_DEGREE
