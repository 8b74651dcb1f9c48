"""Chart data: Plotly figures, which the browser draws at no cost to the fit, and bars, which need no script."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

_MAX_LINE_POINTS = 300
_REFERENCE_LINE_STYLE = {"color": "#9aa5b1", "width": 1, "dash": "dot"}

type Trace = dict[str, object]


class Figure(TypedDict):
    """The arguments of `Plotly.newPlot` in charts.js."""

    data: list[Trace]
    layout: dict[str, object]


@dataclass
class Bar:
    """`length` is a fraction of the chart's width."""

    name: str
    value_text: str
    length: float
    is_negative: bool


def build_bars(pairs: Iterable[tuple[str, float]], value_format: str, max_magnitude: float = 0) -> list[Bar]:
    """Return a bar per (name, value) pair. `max_magnitude` gets the full width, and defaults to the largest value's."""
    pairs = list(pairs)
    scale = max_magnitude or max((abs(value) for _, value in pairs), default=0) or 1
    return [Bar(name, value_format.format(value), abs(value) / scale, is_negative=value < 0) for name, value in pairs]


def build_figure(
    x_title: str,
    y_title: str,
    traces: list[Trace],
    *,
    x_axis: Mapping[str, object] = {},
    y_axis: Mapping[str, object] = {},
) -> Figure:
    """`x_axis` and `y_axis` are additional Plotly axis attributes."""
    layout: dict[str, object] = {
        "xaxis": {"title": {"text": x_title}, **x_axis},
        "yaxis": {"title": {"text": y_title}, **y_axis},
    }
    return Figure(data=traces, layout=layout)


def build_line_trace(x: ArrayLike, y: ArrayLike, name: str | None = None, **style: object) -> Trace:
    """A line of more than `_MAX_LINE_POINTS` points is downsampled, and keeps both endpoints."""
    point_count = min(np.size(x), _MAX_LINE_POINTS)
    indices = np.unique(np.linspace(0, np.size(x) - 1, point_count).round().astype(int))
    return _build_trace(np.asarray(x)[indices], np.asarray(y)[indices], name, {"mode": "lines", **style})


def build_scatter_trace(x: ArrayLike, y: ArrayLike, **marker: object) -> Trace:
    return _build_trace(x, y, None, {"mode": "markers", "marker": marker})


def build_histogram_trace(edges: np.ndarray, counts: np.ndarray) -> Trace:
    return _build_trace((edges[1:] + edges[:-1]) / 2, counts, None, {"type": "bar"})


def build_reference_trace(x: ArrayLike, y: ArrayLike) -> Trace:
    """Return a dotted baseline, such as the diagonal of a ROC plot."""
    return build_line_trace(x, y, line=_REFERENCE_LINE_STYLE, hoverinfo="skip")


def _build_trace(x: ArrayLike, y: ArrayLike, name: str | None, style: Mapping[str, object]) -> Trace:
    return {
        "x": _to_json_numbers(x),
        "y": _to_json_numbers(y),
        # Plotly interprets HTML tags in a trace's name.
        "name": escape(name or "", quote=False),
        "showlegend": name is not None,
        **style,
    }


def _to_json_numbers(numbers: ArrayLike) -> list[float | None]:
    return [float(f"{number:.12g}") if np.isfinite(number) else None for number in np.asarray(numbers, float).tolist()]
