"""Simulates ranks that draw packs of mixed lengths."""

import numpy as np

from smartpad_plugin import pack
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step.layout import StepLayout
from smartpad_plugin.step.plan import Limits, Pool, plan_step

CAPACITY, RANKS = 8192, 8
# Of a layer of Llama-3.1-8B: its weights, and the width of its attention.
_WEIGHTS, _WIDTH = 218e6, 4096


def busiest_ranks(packs: int, steps: int) -> np.ndarray:
    """The busiest rank's multiplications over the mean in each step: as drawn, and as planned.

    Lengths are log-normal with a median of 400, and a tenth are above 1,800. Each rank draws `packs` in a step.
    """
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(400), 1.2, 15 * RANKS * packs * steps).astype(int).clip(8, CAPACITY)
    rows = [np.array(row) for row in pack(lengths, CAPACITY)]
    ratios = []
    for step in rng.permutation(len(rows))[: steps * RANKS * packs].reshape(steps, -1):
        own, sizes = lengths[np.concatenate([rows[each] for each in step])], [len(rows[each]) for each in step]
        pool = Pool(own[:, None], sizes, ranks=RANKS, padded_sizes=[CAPACITY] * len(step))
        plans = plan_step([pool], StepLayout(Rounding(32, 8), True), Limits(CAPACITY, CAPACITY))
        assert sorted(sample for plan in plans for sample in plan.samples) == list(range(len(own)))
        assert len({len(plan.passes) for plan in plans}) == 1
        drawn = [packs * CAPACITY * _WEIGHTS + _WIDTH * (each**2).sum() for each in _by_rank(own, sizes)]
        planned = [
            sum(each.flat_length for each in plan.passes) * _WEIGHTS + _WIDTH * (own[plan.samples] ** 2).sum()
            for plan in plans
        ]
        ratios.append([max(work) / np.mean(work) for work in (drawn, planned)])
    return np.array(ratios).T


def _by_rank(lengths: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(lengths, np.reshape(sizes, (RANKS, -1)).sum(axis=1).cumsum()[:-1])
