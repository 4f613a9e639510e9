"""A comparison as one HTML page that needs no script and no network."""

from html import escape

from .plot import as_svg
from .summary import Comparison, notes, sources, speed, tables

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; }
.source, .note, footer { color: #555; overflow-wrap: anywhere; } .note, footer { font-size: .85rem; }
.verdict { font-weight: bold; border-left: 4px solid #999; padding-left: .8rem; }
.warning { border-left: 4px solid #d9a22b; padding-left: .8rem; }
.same { border-color: #2e8b57; } .different { border-color: #c0392b; color: #c0392b; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100%; max-width: 38rem;
  margin: 1.5rem 0; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ccc; text-align: right; }
th:first-child { text-align: left; padding-left: 0; } tbody th { font-weight: normal; }
figure { margin: 1.5rem 0; } svg { width: 100%; height: auto; }
"""


def render_page(comparison: Comparison) -> str:
    names, verdict = [escape(run["name"]) for run in comparison["runs"]], comparison["verdict"]
    versions = ", ".join(f"{name} {version}" for name, version in comparison["versions"].items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>smartpad compare: {escape(comparison["config"])}</title>
<style>{_STYLE}</style>
<h1>{names[1]} beside {names[0]}</h1>
<p class="source">{"<br>".join(map(escape, sources(comparison)))}</p>
<p class="verdict {escape(verdict["result"])}">{escape(verdict["summary"])}</p>
<p>{escape(speed(comparison))}</p>
{"".join(f'<p class="warning">{escape(warning)}</p>' for warning in comparison["warnings"])}
<figure role="img" aria-label="The loss by step and by time, and the gradient norm">{as_svg(comparison)}</figure>
{"".join(map(_table, tables(comparison)))}
{"".join(f'<p class="note">{escape(note)}</p>' for note in notes(comparison))}
<footer>{escape(versions)}</footer>
</html>
"""


def _table(rows: list[list[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, *cells in rows[1:]
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
