"""Programs, configs and files of the release keep working. tests/released holds what releases wrote."""

import json
import shutil
from pathlib import Path

import pytest

from smartpad_plugin import attach
from tests.released import run, surface

FOLDER = Path(surface.__file__).parent
RELEASED = json.loads((FOLDER / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface.describe()


@pytest.mark.parametrize("name", RELEASED["ordered"])
def test_arguments_and_fields_keep_their_order_and_defaults(today, name):
    released, found = RELEASED["ordered"][name], today["ordered"][name]
    assert found[: len(released)] == released
    assert all("=" in added for added in found[len(released) :])


@pytest.mark.parametrize("name", RELEASED["unordered"])
def test_names_keys_and_flags_remain(today, name):
    assert set(RELEASED["unordered"][name]) <= set(today["unordered"][name])


def keys_of(value, prefix=""):
    items = value.items() if isinstance(value, dict) else ()
    return {name for key, each in items for name in (prefix + key, *keys_of(each, f"{prefix}{key}."))}


def test_a_released_checkpoint_resumes_and_ends_in_the_released_report(tmp_path):
    trainer = run.build_trainer(tmp_path)
    attach(trainer)
    trainer.train(str(FOLDER / "checkpoint-2"))
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [entry["loss"] for entry in steps] == pytest.approx(json.loads((FOLDER / "losses.json").read_text()))
    assert steps[-1].keys() >= steps[0].keys() >= {"padding_share", "real_tokens_per_second"}

    released, found = (json.loads((folder / "smartpad_report.json").read_text()) for folder in (FOLDER, tmp_path))
    assert keys_of(released) - keys_of(released["versions"], "versions.") <= keys_of(found)
    for key in ("schema_version", "real_tokens", "supervised_tokens", "cut_tokens", "first_step", "last_step"):
        assert found[key] == released[key]
    assert 0 < found["padding_tokens"] <= released["padding_tokens"]

    saved, again = (
        json.loads((checkpoint / "trainer_state.json").read_text())["stateful_callbacks"]["smartpad"]
        for checkpoint in (FOLDER / "checkpoint-2", tmp_path / "checkpoint-4")
    )
    assert keys_of(saved) <= keys_of(again)
    assert again["seconds"] > saved["seconds"]


def test_a_checkpoint_with_a_budget_resumes_without_its_ceiling(tmp_path):
    """The state is as 6097069 wrote it for the same run, and then as if a pass had once run out of memory."""
    checkpoint = shutil.copytree(FOLDER / "checkpoint-2", tmp_path / "released")
    state = json.loads((FOLDER / "trainer_state-6097069.json").read_text())
    saved = state["stateful_callbacks"]["smartpad"]
    assert saved["budget"]["ceiling"] is None
    saved["budget"] |= {"floor": 4096, "ceiling": 1}
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    trainer = run.build_trainer(tmp_path)
    attach(trainer)
    trainer.train(str(checkpoint))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(json.loads((FOLDER / "losses.json").read_text()))
    report, released = (json.loads((folder / "smartpad_report.json").read_text()) for folder in (tmp_path, FOLDER))
    assert (report["passes"], report["real_tokens"]) == (saved["counts"]["passes"] + 3, released["real_tokens"])
