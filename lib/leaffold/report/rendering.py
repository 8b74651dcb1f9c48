"""The Jinja environment and its filters. Autoescaping is on, so text from the data is never read as markup."""

import json
from functools import cache, partial
from importlib.resources import files

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from leaffold.core.data.values import canonicalize


def render_template(name: str, **context: object) -> str:
    return _get_environment().get_template(name).render(context)


def format_number(value: float) -> str:
    """Return about four significant digits, or an empty string if `value` is not finite."""
    if not np.isfinite(value):
        return ""
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1 else f"{value:.4g}"


def _format_value(value: object) -> str:
    """Return the text of a label or a cell. A missing value is empty."""
    return value if isinstance(value, str) else canonicalize(value) or ""


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(lambda name: _read_resource(f"templates/{name}")),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number,
        thousands="{:,}".format,
        value_text=_format_value,
        # Unlike the result of the built-in `tojson`, this is escaped, so it is safe in a double-quoted attribute.
        json_text=partial(json.dumps, allow_nan=False),
    )
    environment.globals.update(read_asset=_read_asset, read_plotly_script=_read_plotly_script)
    return environment


def _read_resource(path: str) -> str:
    """Read a file of this package, which spark-submit may have shipped as a zip archive."""
    return files("leaffold.report").joinpath(path).read_text("utf-8")


def _read_asset(path: str) -> Markup:
    return Markup(_read_resource(path))


def _read_plotly_script() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(get_plotlyjs())
