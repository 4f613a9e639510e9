"""A comparison as one HTML page that needs no script and no network."""

import math
from collections.abc import Mapping
from html import escape
from typing import Any

from .comparison import curve, notes, table

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 440, 290, 48, 44, 12
_STYLE = """
:root { color-scheme: light dark; --first: #d9822b; --second: #1f6fd0; --line: #8884; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1rem; margin: 0; }
.source, footer { opacity: .7; overflow-wrap: anywhere; } footer { font-size: .8rem; margin-top: 2rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100%; max-width: 38rem; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: right; }
th:first-child { text-align: left; padding-left: 0; } tbody th { font-weight: normal; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 1.5rem; }
svg { width: 100%; } svg text { fill: currentColor; font-size: 12px; } svg line { stroke: var(--line); }
polyline { fill: none; stroke: currentColor; stroke-linejoin: round; stroke-linecap: round; }
.run0 { color: var(--first); stroke-width: 5; } .run1 { color: var(--second); stroke-width: 2; }
"""


def render_page(comparison: Mapping[str, Any]) -> str:
    header, *rows = table(comparison)
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, *cells in rows
    )
    names = [escape(run["name"]) for run in comparison["runs"]]
    legend = " &emsp; ".join(f'<b class="run{index}">━</b> {name}' for index, name in enumerate(names))
    versions = ", ".join(f"{name} {version}" for name, version in comparison["versions"].items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>smartpad compare: {escape(comparison["config"])}</title>
<style>{_STYLE}</style>
<h1>{names[1]} beside {names[0]}</h1>
<p class="source">{escape(comparison["config"])}, in {escape(comparison["host"])}</p>
<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>
{"".join(f"<p>{escape(note)}</p>" for note in notes(comparison))}
<p>{legend}</p>
<div class="charts">{_chart(comparison, "step", "Loss by step")}{_chart(comparison, "seconds", "Loss by time")}</div>
<footer>{escape(versions)}</footer>
</html>
"""


def _chart(comparison: Mapping[str, Any], by: str, title: str) -> str:
    curves = [curve(run, by) for run in comparison["runs"]]
    points = [point for each in curves for point in each]
    if not points:
        return f"<div><h2>{title}</h2><p>No finite loss was logged.</p></div>"
    across = _ticks(0, max(x for x, _ in points), smallest=1 if by == "step" else 0)
    up = _ticks(min(y for _, y in points), max(y for _, y in points))

    def at_x(value: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _MARGIN) * value / across[-1], 1)

    def at_y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _MARGIN) * (value - up[0]) / (up[-1] - up[0]), 1)

    parts = [
        f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{at_y(y)}" y2="{at_y(y)}"/>'
        f'<text x="{_LEFT - 6}" y="{at_y(y) + 4}" text-anchor="end">{y:g}</text>'
        for y in up
    ]
    parts += [f'<text x="{at_x(x)}" y="{_HEIGHT - 26}" text-anchor="middle">{x:g}</text>' for x in across]
    parts.append(f'<text x="{at_x(across[-1] / 2)}" y="{_HEIGHT - 6}" text-anchor="middle">{by}</text>')
    for index, each in enumerate(curves):
        line = " ".join(f"{at_x(x)},{at_y(y)}" for x, y in each[:1] + each)  # The repeat makes one step show.
        parts.append(f'<polyline class="run{index}" points="{line}"/>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<div><h2>{title}</h2>{svg}</div>"


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((high - low) / 5, smallest) or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
