"""The budget's growth by time, on a simulated GPU. Nothing here has been compared with a real one."""

import numpy as np

from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step.budget import Budget, Speed, after_step
from smartpad_plugin.step.layout import StepLayout

LAYOUT = StepLayout(Rounding(32, 8), flatten=True, host_multiple=8)


def train(samples, seconds_of_pass):
    """Returns the last budget, and the sizes of each step's passes."""
    budget, steps = Budget(floor=900), []
    for lengths in 20 + np.random.default_rng(0).gamma(1.6, 130, (40, samples, 1)).astype(int).clip(max=880):
        sizes, size = [1] * samples, max(budget.floor, budget.target)
        passes = [each.size(1) for each in LAYOUT.merged(lengths, sizes, size, LAYOUT.drawn(lengths, sizes), list)]
        seconds = sum(map(seconds_of_pass, passes)) / lengths.sum()
        budget = after_step(budget, len(passes), Speed(np.mean(passes), seconds, max(passes)))
        steps.append(passes)
    return budget, steps


def test_it_starts_at_the_floor_and_grows_by_steps_to_one_pass():
    _, steps = train(32, lambda size: 0.15 + 1e-4 * size)
    largest = np.array([max(step) for step in steps])
    assert largest[0] <= 900
    assert (largest[1:] <= 2 * np.maximum.accumulate(largest)[:-1] + 16).all()
    assert np.mean([len(step) for step in steps[8:]]) < 1.1


def test_it_stops_growing_once_time_per_token_stops_falling():
    budget, steps = train(128, lambda size: 0.002 + 1e-4 * size)
    assert budget.strikes == 2
    assert max(map(max, steps)) < 4096


def test_it_goes_back_where_larger_passes_have_to_recompute_more():
    budget, steps = train(128, lambda size: 0.05 + 1e-4 * size * (1.4 if size > 4000 else 1))
    assert max(steps[-1]) <= budget.target < 4000 < max(map(max, steps))
