"""The budget's growth on simulated cards. Nothing here has been compared with a real one."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step import budget as rules
from smartpad_plugin.step.budget import Budget, Cost, Reading, Speed
from smartpad_plugin.step.layout import StepLayout

GB = 10**9
LAYOUT = StepLayout(Rounding(32, 8), flatten=True, host_multiple=8)


class OutOfMemory(Exception):
    pass


@dataclass
class Card:
    free: float = 60 * GB
    """Beside the weights."""
    optimizer: float = GB
    """Taken after the first step."""
    gradients: float = GB / 2
    per_position: float = 10**6
    per_pair_of_positions: float = 0
    fragmentation: float = 1
    """A pass needs this many times the memory that its tensors take, which no measurement shows."""
    evaluation: float = 0
    seconds_per_pass: float = 0.15
    peak: float = 0
    passes: list[list[int]] = field(default_factory=list)
    failures: int = 0

    def run(self, groups, resting):
        for index, lengths in enumerate(groups):
            held = resting + self.gradients * bool(index)
            taken = self.per_position * lengths.sum() + self.per_pair_of_positions * (lengths @ lengths)
            if held + taken * self.fragmentation > self.free:
                raise OutOfMemory
            self.peak = max(self.peak, held + taken, resting + self.gradients)

    def train(self, steps, size, can_redo=None):
        """Without `can_redo`, as the host would."""
        budget = Budget()
        for index, lengths in enumerate(steps):
            resting = self.optimizer * bool(index)
            if can_redo is None:
                self.run([np.full(size, each.max()) for each in lengths.reshape(-1, size)], resting)
            else:
                budget = self._step(budget, lengths, size, resting, can_redo)
            if index % 5 == 0:
                self.peak = max(self.peak, resting + self.evaluation)
        return budget

    def _step(self, budget, lengths, size, resting, can_redo):
        sizes, before = [size] * (len(lengths) // size), self.peak
        drawn = LAYOUT.drawn(lengths[:, None], sizes)
        budget = rules.after_drawing(budget, drawn.largest)
        allowed = rules.allowance(budget, drawn.largest, lengths.max(), self.free - resting, can_redo)
        groups = [lengths[shape.samples] for shape in LAYOUT.merged(lengths[:, None], sizes, allowed, drawn, list)]
        positions = [int(group.sum()) for group in groups]
        try:
            self.run(groups, resting)
        except OutOfMemory:
            if not can_redo or allowed == drawn.largest:
                raise
            self.failures += 1
            return self._step(rules.after_running_out(budget, max(positions)), lengths, size, resting, can_redo)
        self.passes.append(positions)
        costs = [
            Cost((self.peak - held) / group.sum(), group @ group / group.sum() if self.per_pair_of_positions else None)
            for group, held in zip(groups, (resting, resting + self.gradients), strict=False)
        ]
        speed = Speed(np.mean(positions), 1e-4 + self.seconds_per_pass * len(groups) / lengths.sum(), max(positions))
        cost = min(costs, key=lambda each: each.bytes_per_position)
        return rules.after_step(budget, Reading(len(groups), speed, cost, self.peak > before, self.gradients))


def draw(samples=32, seed=0, late=(), first=()):
    steps = 20 + np.random.default_rng(seed).gamma(1.6, 130, (40, samples)).astype(int)
    steps[0, : len(first)], steps[30, : len(late)] = first, late
    return steps


CARDS = {
    "roomy": (Card(), {}),
    "tight": (Card(free=6 * GB), {}),
    "fragmenting": (Card(free=12 * GB, fragmentation=1.9), {}),
    "a late long sample": (Card(free=20 * GB), {"late": [4000]}),
    "late long samples in quadratic attention": (Card(per_pair_of_positions=12_000), {"late": [1000] * 24}),
    "an evaluation that needs more": (Card(free=12 * GB, evaluation=10.5 * GB), {}),
    "large gradients and optimizer": (Card(optimizer=40 * GB, gradients=14 * GB), {}),
}


@pytest.mark.parametrize("can_redo", [False, True])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CARDS)
def test_no_case_fails_that_the_hosts_layout_survives(name, size, can_redo):
    card, options = CARDS[name]
    survived = 0
    for seed in range(5):
        steps, ours = draw(seed=seed, **options), replace(card, passes=[])
        try:
            replace(card).train(steps, size)
        except OutOfMemory:
            continue
        survived += 1
        ours.train(steps, size, can_redo)
        assert sum(map(len, ours.passes)) < 0.6 * steps.size / size
    assert survived


@pytest.mark.parametrize("name", ["tight", "fragmenting", "late long samples in quadratic attention"])
def test_the_control_without_margin_or_regard_for_length_fails(monkeypatch, name):
    monkeypatch.setattr(rules, "SHARE_IF_FATAL", 2.0 if name == "tight" else 1.0)
    monkeypatch.setattr(Cost, "at", lambda self, _: self.bytes_per_position)
    card, options = CARDS[name]
    with pytest.raises(OutOfMemory):
        replace(card, passes=[]).train(draw(**options), 1, can_redo=False)


def test_a_floor_from_before_the_optimizer_had_a_state_is_not_trusted():
    card, steps = Card(free=10 * GB, optimizer=6 * GB), draw(first=[9000])
    replace(card).train(steps, 1)
    assert card.train(steps, 1, can_redo=False).floor == 9000


def test_fragmentation_beyond_the_margin_costs_one_process_a_few_redone_steps():
    card = Card(free=12 * GB, fragmentation=4)
    assert card.train(draw(), 1, can_redo=True).ceiling
    assert 0 < card.failures <= 2


def test_it_starts_at_the_floor_and_grows_by_steps_to_one_pass():
    card, steps = Card(), draw()
    card.train(steps, 1, can_redo=False)
    largest = np.array([max(step) for step in card.passes])
    assert largest[0] <= steps[0].max()
    assert (largest[1:] <= 2 * np.maximum.accumulate(largest)[:-1] + 16).all()
    assert np.mean([len(step) for step in card.passes[8:]]) < 1.1


def test_it_stops_growing_once_time_per_token_stops_falling():
    card = Card(seconds_per_pass=0.002)
    assert card.train(draw(samples=128), 1, can_redo=False).strikes == 2
    assert max(max(step) for step in card.passes) < 4096


def test_without_a_card_it_is_the_floor():
    budget = rules.after_drawing(Budget(floor=900, target=4096), 300)
    assert rules.allowance(budget, 300, 300, None, can_redo=True) == 900


def test_after_a_resume_memory_is_measured_again():
    budget = Card().train(draw(), 1, can_redo=False)
    assert rules.allowance(budget, 500, 500, 60 * GB, can_redo=False) == budget.target > 4096
    assert rules.allowance(Budget(**budget.saved()), 500, 500, 60 * GB, can_redo=False) == 500
