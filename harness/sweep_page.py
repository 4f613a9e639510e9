"""Writes the manual's page of models from the sweep's outcomes."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping

import transformers

from .shrink_rules import LONGEST, WINDOW
from .sweep import LENGTHS, NOT_SHRUNK, NOT_TRAINED, UPDATE_TOLERANCE, Outcome

_FAULTY = "faulty"
_LONGEST_ERROR = 90
_METHOD = f"""
`make test-models` builds a tiny random model of each causal type in transformers {transformers.__version__}, and writes
this page. Each model has every kind of layer in its type's default config, and no dropout. A plain Trainer trains it in
float32 on the CPU, for two steps on samples of {min(LENGTHS)} to {LONGEST} tokens; windows, chunks and top-k of keys
are cut to {WINDOW} or less. The run is repeated with smartpad, under `batching: auto` and `batching: host`.
The losses and gradient norms must agree, the weights' updates must agree within {UPDATE_TOLERANCE:.1%} of their size,
and the model's inputs must show the [layout](batching.md) that smartpad logged.
"""
_SCOPE = """
smartpad decides on your own model and trainer, so a checkpoint with another config may get another layout than its type
has here. `make test` runs twenty widely used types.
"""
# For each outcome: its heading, what it means, and what its reasons are.
_SECTIONS = {
    _FAULTY: ("Faulty", "The training differs with smartpad, or crashes.", "Fault"),
    "flatten": ("Flattened", "The same training, with the samples laid end to end.", None),
    "regroup": ("Regrouped", "The same training, with similar lengths in one micro-batch.", "Why not flattened"),
    "host": ("The host's layout", "The same training, in the Trainer's own micro-batches.", "Why"),
    NOT_TRAINED: ("Not trainable", "Untested: the tiny model fails on these samples without smartpad.", "Error"),
    NOT_SHRUNK: ("Not shrunk", "Untested: no tiny model could be built.", "Error"),
}


def page(outcomes: Mapping[str, Outcome]) -> str:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for model_type, outcome in sorted(outcomes.items()):
        kind, reason = (_FAULTY, outcome.faults[0]) if outcome.faults else (outcome.kind, outcome.reason)
        if outcome.faults or not outcome.trains:
            reason = textwrap.shorten(reason, _LONGEST_ERROR, placeholder=" ...")
        groups[kind][reason].append(model_type)

    sections = {kind: section for kind, section in _SECTIONS.items() if kind in groups}
    counts = [(title, sum(map(len, groups[kind].values())), meaning) for kind, (title, meaning, _) in sections.items()]
    parts = ["# Models", _wrap(_METHOD), _wrap(_SCOPE)]
    parts.append(_table(("Outcome", "Types", "Meaning"), [*counts, ("All", len(outcomes), "")]))
    for kind, (title, _, column) in sections.items():
        rows = [(_names(types), reason) for reason, types in sorted(groups[kind].items(), key=lambda row: -len(row[1]))]
        parts += [f"## {title}", _table(("Types", column), rows) if column else _wrap(rows[0][0])]
    return "\n\n".join(parts) + "\n"


def _names(types: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in types)


def _table(header: tuple, rows: list[tuple]) -> str:
    lines = ["| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _wrap(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)
