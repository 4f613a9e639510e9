"""Says what did not fit."""

from bisect import bisect
from typing import Any, NamedTuple

import torch

from ...config.facts import RunFacts
from ...errors import SmartPadError
from ...passes.build import Pass
from ...step.ladder import Saves
from ...step.memory import Load
from ...step.planner import Planner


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


class Shortage(NamedTuple):
    """In bytes, weights and optimizer included."""

    needed: str
    available: str
    longest: int
    """About the longest length that would fit, or 0 if none does."""


def does_not_fit(facts: RunFacts, shape: Shape, saves: Saves | None, shortage: Shortage) -> DoesNotFit:
    """`saves` is None for an evaluation. `auto_find_batch_size` knows the error by its first sentence."""
    lower = f"{facts.length_key} to about {shortage.longest}" if shortage.longest else facts.length_key
    if shape.rows == 1:
        what = f"A {'sample' if shape.are_samples else 'row'} of {shape.longest:,} tokens, alone and {_how(saves)},"
    else:
        size = f" of {shape.rows} rows of {shape.longest:,} tokens" if shape.rows else ""
        what = f"A micro-batch{size}, which cannot be split in this run, {_how(saves)},"
        lower = f"the evaluation's batch size or {lower}" if saves is None else f"the micro-batch size or {lower}"
    return DoesNotFit(
        f"the run is out of memory. {what} needs {shortage.needed} bytes, weights and optimizer included, and "
        f"{shortage.available}. Lower {lower}, or give the run more memory. Nothing was cut."
    )


def lacks_host_ram(facts: RunFacts, shape: Shape, needed: int, available: int, longest: int) -> DoesNotFit:
    lower = f"{facts.length_key} to about {longest}" if longest else facts.length_key
    return DoesNotFit(
        f"the run is out of memory. It lacks host RAM: {shape.longest:,} tokens fit the GPU only with {needed:,} bytes "
        f"of the layers' inputs in pinned RAM, and this process may pin {available:,}. Lower {lower}, or give the run "
        "more RAM. Nothing was cut."
    )


def longest_that_fits(planner: Planner, load: Load, longest: int, rung: int, needed: float, room: float) -> int:
    """The estimate gives the shape of the curve, and `needed` its height at `longest`. Both figures are of the pass."""

    def estimate(length: int) -> float:
        share = length / longest
        positions, logits = int(load.positions * share), int(load.logits * share)
        shorter = load._replace(positions=positions, attended=load.attended * share**2, logits=logits)
        gradients = planner.memory.gradient_bytes
        return float(planner.costs.peaks(shorter, planner.ladder, planner.training)[rung]) + gradients

    if not longest:
        return 0
    allowed = room * estimate(longest) / max(needed, 1)
    found = max(bisect(range(longest), allowed, key=estimate) - 1, 0)
    return found - found % 10 ** max(len(str(found)) - 2, 0)


def _how(saves: Saves | None) -> str:
    if saves is None:
        return "in an evaluation"
    if saves.kept:
        return "with checkpointing as it is set"
    more = [" and its MLP in tiles"] * (saves.tiled > 0) + [" and its input in host RAM"] * (saves.offloaded > 0)
    return f"with every layer checkpointed{''.join(more)}"
