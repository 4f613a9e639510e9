"""Holds `smartpad plan` to what training decides."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from smartpad_plugin.cli.plan import planned
from smartpad_plugin.cli.worker import tokenise
from smartpad_plugin.config.files import load_config
from smartpad_plugin.estimate.expect import expected_strategy, with_expectations
from smartpad_plugin.patching import comes_from
from smartpad_plugin.planning.planner import make_plan
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.run import parse_config
from smartpad_plugin.trainer.attach import attachment_of
from smartpad_plugin.trial.driver import driver_for


def forecast_of(config: Path, folder: Path, world_size: int = 1, gpus: Sequence[int] = ()) -> dict[str, Any]:
    """What `smartpad plan --data --json` prints, with the host in this process."""

    def run_here(task: dict[str, Any], place: Path, variables: dict[str, str], _: Any) -> Any:
        driver = driver_for(create_manager(), task["host"])
        with mock.patch.object(os, "environ", os.environ), mock.patch.dict(os.environ, variables):
            return tokenise(driver, place, task["config"], task["limit"], task["packs"])

    with mock.patch("smartpad_plugin.cli.plan.run_task", run_here), mock.patch.object(tempfile, "tempdir", str(folder)):
        return planned(
            create_manager(), load_config(config), {"WORLD_SIZE": str(world_size)}, with_data=True, gpus=gpus
        )


def assert_as_forecast(plan: dict[str, Any], report: dict[str, Any]) -> None:
    """The passes are within 2%, and the padding within one point, of the report of one epoch."""
    rows = {each["layout"]: each for each in plan["data"]["layouts"]}
    ours, turns = rows[plan["data"]["expected"]], report["last_step"] * report["world_size"]
    assert plan["declined"].keys() == report["declined"].keys()
    np.testing.assert_allclose(ours["passes_per_step"], report["passes"] / turns, rtol=0.02)
    np.testing.assert_allclose(ours["padding_share"], report["padding_share"], atol=0.01)
    np.testing.assert_allclose(rows["stock"]["passes_per_step"], report["stock_passes"] / turns, rtol=0.02)
    stock = report["stock_positions"] / report["last_step"]
    np.testing.assert_allclose(rows["stock"]["positions_per_step"], stock, rtol=0.02)


def assert_foretold(config: Path, environment: dict[str, str], trainer: Any) -> None:
    """Every job that a host trains goes through this. The two may differ only by what the probe finds, or the lengths.

    No config shows what a trainer does that comes from a test's own plugin.
    """
    if (
        (attachment := attachment_of(trainer)) is None
        or not attachment.facts.training
        or comes_from(trainer, ["tests"])
    ):
        return
    parsed = parse_config(create_manager(), load_config(config), None, {**os.environ, **environment})
    assert attachment.facts.stage == parsed.facts.stage
    strategy = expected_strategy(parsed.facts, parsed.settings)
    expected, found = strategy.declined(), attachment.strategy.declined()
    wrong = {name: (expected[name], why) for name, why in found.items() if why != expected[name]}
    assert all(re.search("in the probe,|not causal|on this data", why or "") for _, why in wrong.values()), wrong
    plan = with_expectations(make_plan(parsed.facts, parsed.settings), parsed.facts, strategy)
    assert wrong or plan.pad_to_multiple_of == attachment.plan.pad_to_multiple_of
