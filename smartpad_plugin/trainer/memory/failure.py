"""Says what did not fit."""

from typing import Any, NamedTuple

import torch

from ...config.facts import RunFacts
from ...errors import SmartPadError
from ...passes.build import Pass


class DoesNotFit(SmartPadError, torch.cuda.OutOfMemoryError):
    """The smallest pass that smartpad may make needs more memory than there is."""


class Shape(NamedTuple):
    rows: int
    """0 if a batch of the host's has none that can be told."""
    longest: int
    are_samples: bool


def shape_of(step_pass: Pass | None, inputs: Any) -> Shape:
    """Of a pass, or else of the host's `inputs`."""
    if step_pass:
        return Shape(step_pass.samples, step_pass.longest, True)
    fields: Any = getattr(inputs, "items", tuple)()
    found = [own.shape for name, own in fields if "ids" in name and getattr(own, "ndim", 0) == 2]
    return Shape(max((rows for rows, _ in found), default=0), max((width for _, width in found), default=0), False)


def does_not_fit(facts: RunFacts, shape: Shape, needed: str, available: str, layers: str) -> DoesNotFit:
    """`layers` says how the pass was run. `auto_find_batch_size` knows the error by its first sentence."""
    if shape.rows == 1:
        what = f"A {'sample' if shape.are_samples else 'row'} of {shape.longest:,} tokens, alone and {layers},"
        remedy = f"Lower {facts.length_key}"
    else:
        size = f" of {shape.rows} rows of {shape.longest:,} tokens" if shape.rows else ""
        what = f"A micro-batch{size}, which cannot be split in this run, {layers},"
        remedy = f"Lower the micro-batch size or {facts.length_key}"
    return DoesNotFit(
        f"the run is out of memory. {what} needs {needed} bytes, weights and optimizer included, and {available}. "
        f"{remedy}, or give the run more memory. Nothing was cut."
    )
