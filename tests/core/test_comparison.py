"""How `smartpad compare` reads its sides, judges two runs and shows them. The runs here are made up."""

import copy
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

from smartpad_plugin import ConfigError, Loss, RunFacts
from smartpad_plugin.cli.main import main
from smartpad_plugin.compare.comparison import Trial, compare_runs
from smartpad_plugin.compare.page import render_page
from smartpad_plugin.compare.plot import save_plot
from smartpad_plugin.compare.sides import Side, read_sides
from smartpad_plugin.compare.summary import differences, savings, speed, table
from smartpad_plugin.config.trainer import Expected
from smartpad_plugin.report.counts import Counts

NAME = "<script>alert(1)</script>\"'&$\\frac$.yaml"


def run(losses=(2.0, 1.5, 1.0), seconds=1.0, step=None, **more):
    usual = {**vars(Counts(real_tokens=900, supervised_tokens=900)), "grad_norm": 1.0, "pace": 100, "waiting": 0}
    usual["sketch"] = [3.0, 4.0]
    steps = [{**usual, "seconds": at * seconds, "loss": loss, **(step or {})} for at, loss in enumerate(losses, 1)]
    setup = {"device": "CPU", "peak_memory_bytes": 2**30 * seconds, "batching": None, "precision": "float32"}
    return {**setup, "mends": [], "steps": steps, **more}


@pytest.fixture
def compared(monkeypatch, tmp_path):
    def compare(*runs, keys=({}, {}), path="a.yaml", **facts):
        """Without a third run, other rounding changes nothing in the first."""
        left = copy.deepcopy([*runs, copy.deepcopy(runs[0])])
        monkeypatch.setattr("smartpad_plugin.compare.comparison.run_task", lambda *_: left.pop(0))
        sides = [
            Side(name, Path(path), [f"x={path}"], own) for name, own in zip(("stock", "smartpad"), keys, strict=True)
        ]
        return compare_runs(sides, Trial(RunFacts(**facts), 3, None, lambda _: print, tmp_path))

    return compare


@pytest.mark.parametrize(
    ("ours", "result", "step"),
    [
        (run(), "same", None),
        (run([2.00005, 1.5, 1.0]), "same", None),
        (run([2.0, 1.505, 1.1]), "different", 2),
        (run([2.0, 1.505, 1.0], precision="bf16"), "same", None),
        (run([2.0, 1.53, 1.0], precision="bf16"), "different", 2),
        (run(step={"grad_norm": 1.01}), "different", 1),
        (run([2.0, 1.5, None]), "different", 3),
        (run([2.0, 1.5]), "different", 3),
        (run(step={"grad_norm": None}), "different", 1),
        (run(step={"grad_norm": None}, precision="fp16"), "different", 1),
        (run([3, 3, 3], step={"real_tokens": 800}), "different", 1),
        (run([3, 3, 3], batching="packing"), "not judged", None),
        (run([3, 3, 3], mends=["EOS keeps its label."]), "not judged", None),
        (run(mends=["EOS keeps its label."]), "same", None),
        (run([3, None, 3], batching="packing"), "different", 2),
        (run(step={"supervised_tokens": 899}, precision="bf16"), "different", 1),
    ],
)
def test_the_verdict(compared, ours, result, step):
    verdict = compared(run(), ours)["verdict"]
    assert (verdict["result"], verdict["step"]) == (result, step)
    assert step is None or f"step {step}" in verdict["summary"]


def test_an_overflow_in_fp16_is_no_difference(compared):
    ours = run(precision="fp16")
    ours["steps"][0]["grad_norm"] = None
    assert compared(run(), ours)["verdict"]["result"] == "same"


def test_a_loss_without_labels_gets_no_slack_for_them(compared):
    runs = (run([loss], step={"supervised_tokens": 0}, precision="bf16") for loss in (0.69, 0.95))
    assert compared(*runs, stage="rm")["verdict"]["result"] == "different"


def test_the_rounding_of_one_pair_in_bf16_is_no_difference(compared):
    """As SmolLM2-135M logged it in LLaMA-Factory."""
    runs = (run([loss], step={"supervised_tokens": 400}, precision="bf16") for loss in (0.674952, 0.780417))
    assert compared(*runs, stage="dpo")["verdict"]["result"] == "same"


def test_other_samples_excuse_no_earlier_step(compared):
    ours = run([9, 1.5, 1])
    ours["steps"][2]["real_tokens"] += 1
    assert compared(run(), ours, keys=({"seed": 1}, {}))["verdict"]["step"] == 1


@pytest.mark.parametrize(("key", "result"), [("cutoff_len", "not judged"), ("learning_rate", "different")])
def test_a_differing_key_excuses_only_what_it_can_change(compared, key, result):
    keys = {key: 1}, {key: 2}
    assert compared(run(), run([2, 1, 1]), keys=keys)["verdict"]["result"] == "different"
    assert compared(run(), run([2, 1, 1], step={"real_tokens": 5}), keys=keys)["verdict"]["result"] == result


@pytest.mark.parametrize("losses", [[None], [2.0, None], [0.0, 0.0]])
def test_no_loss_and_a_loss_of_0_are_no_agreement(compared, losses):
    assert compared(run(losses), run(losses))["verdict"]["result"] == "not judged"


STUCK = [0.693] * 20
FAULTS = {
    "halved": {"grad_norm": 0.5},
    "zeroed": {"grad_norm": 0.0, "sketch": [0.0, 0.0]},
    "from the wrong side": {"sketch": [-3.0, -4.0]},
}


@pytest.mark.parametrize("precision", ["float32", "bf16", "fp8"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("stage", "start"), [("dpo", 1), ("dpo", 19), ("sft", 2)])
def test_a_wrong_gradient_is_found_at_any_step(compared, precision, fault, stage, start):
    stock, ours = run(STUCK, precision=precision), run(STUCK, precision=precision)
    for step in ours["steps"][start - 1 :]:
        step |= FAULTS[fault]
    verdict = compared(stock, ours, stage=stage)["verdict"]
    assert (verdict["result"], verdict["step"]) == ("different", start)


def test_a_loss_of_pairs_that_is_stuck_is_found(compared):
    learning = [0.693 * 0.95**step for step in range(20)]
    verdict = compared(run(learning, precision="bf16"), run(STUCK, precision="bf16"), stage="dpo")["verdict"]
    assert verdict["result"] == "different"


@pytest.mark.parametrize(("own", "result"), [([3.0, 4.1], "different"), ([4.0, 3.0], "not judged")])
def test_a_gap_that_stocks_own_rounding_makes_too_is_not_judged(compared, own, result):
    stock, ours, again = (run(precision="bf16", step={"sketch": sketch}) for sketch in ([3.0, 4.0], [5.0, 0.5], own))
    assert compared(stock, ours, again, stage="dpo")["verdict"]["result"] == result


@pytest.mark.parametrize(("stage", "result"), [("sft", "same"), ("dpo", "not judged")])
def test_without_a_gradient_only_a_mean_over_labels_is_judged(compared, stage, result):
    assert compared(run(step={"sketch": None}), run(step={"sketch": None}), stage=stage)["verdict"]["result"] == result


def test_the_page_has_the_savings_and_each_difference_beside_its_bound(compared):
    stock = run(
        step={"positions": 1800, "padding_tokens": 900, "recomputed_positions": 1800, "logits": 1800, "passes": 8}
    )
    ours = run([2.0, 1.5001, 1.0], step={"positions": 450, "shared_tokens": 450, "logits": 90, "passes": 1})
    comparison = compared(stock, ours, warnings=("Add the plugin.",))
    assert [row[1:] for row in savings(comparison)[1:]] == [
        ["50.0%", "0.0%"],
        ["0.0%", "50.0%"],
        ["1,800", "90"],
        ["100%", "0%"],
        ["8.0", "1.0"],
    ]
    assert differences(comparison)[1] == ["loss", "2", "0.0001", "0.00031"]
    text = Page(render_page(comparison)).text
    assert all(part in text for part in ("1,800", "0.00031", "gradient norm", "Add the plugin."))
    assert "sketch" not in json.dumps(comparison)


@pytest.mark.parametrize(("stage", "result"), [("grpo", "not judged"), ("sft", "different")])
def test_only_generated_samples_excuse_a_loss_over_micro_batches(compared, stage, result):
    expected = Expected(loss=Loss(None, masks_padding=True))
    assert compared(run(), run([3, 3, 3]), stage=stage, expected=expected)["verdict"]["result"] == result


def test_every_ratio_is_above_one_for_the_better_run(compared):
    comparison = compared(run(seconds=2), run())
    assert [row[-1] for row in table(comparison)[1:]] == ["2.00×", "2.00×", "2.00×"]
    assert speed(comparison) == "With smartpad it trained 2.00× as fast (2.00 to 2.00 over 2 steps)."
    assert "in four steps out of five" in speed(compared(run(STUCK), run(STUCK)))
    assert "too few steps" in speed(compared(run([1]), run([1])))


@pytest.mark.parametrize("steps", [({}, {"pace": 60}), ({"waiting": 0.4}, {"waiting": 0.4})])
def test_a_busy_machine_is_said_to_be_too_noisy(compared, steps):
    assert "too noisy to tell" in speed(compared(*(run(step=each) for each in steps)))


def test_the_keys_of_version_1_stay(compared):
    saved = json.loads(json.dumps(compared(run(), run())))
    assert {"config", "host", "same_samples", "largest_loss_difference", "versions"} < saved.keys()
    assert {"name", "seconds", "real_tokens_per_second", "padding_share", "steps"} < saved["runs"][0].keys()
    assert saved["schema_version"] == 1


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.targets, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.targets += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_nothing_is_fetched(compared, tmp_path):
    comparison = compared(run(), run(device=NAME), path=NAME)
    page = Page(render_page(comparison))
    assert page.text.count("<script>alert(1)</script>") == 6
    assert "script" not in page.tags
    assert {target[0] for target in page.targets} == {"#"}
    save_plot(comparison, tmp_path / "plot.svg")
    assert "3 steps in trainer, on &lt;script&gt;" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("losses", [[2.0, None, 1.0], [0.0], [3.0, 3.0], [None]])
def test_any_run_can_be_drawn(compared, losses):
    assert Page(render_page(compared(run(losses), run(losses)))).tags.count("svg") == 1


@pytest.fixture
def config(tmp_path):
    (tmp_path / "a.yaml").write_text("base_model: /none\nseed: 1")
    (tmp_path / "b.yaml").write_text("model_name_or_path: /none")
    return tmp_path / "a.yaml"


def test_an_override_is_for_both_sides_or_for_one(config):
    words = ["stock:seed=2", "seed=3", "url=a:b", "smartpad:smartpad.strict=true", "hf_hub_token=hf_1"]
    stock, ours = read_sides(config, words, packing=False)
    assert [(each.keys["seed"], each.keys["url"]) for each in (stock, ours)] == [(2, "a:b"), (3, "a:b")]
    assert (stock.keys["smartpad"], ours.keys["smartpad"]) == ({"enabled": False}, {"enabled": True, "strict": True})
    assert (stock.keys["hf_hub_token"], "hf_1" in str(stock.overrides)) == ("hf_1", False)
    with pytest.raises(ConfigError, match="off: or on:"):
        read_sides(config, ["stock:seed=2"], packing=True)


def test_credentials_are_not_shown(config):
    secret = ["hf_token=X", "token=X", "uri=https://u:X@h", "slack_webhook_url=X", "comet={api_key: X}"]
    plain = ["smartpad.pad_token=eos", "smartpad.tokens_per_pass=64"]
    shown = read_sides(config, [*secret, *plain], packing=False)[1].overrides
    assert shown == [*(each.replace(each.partition("=")[2], "...") for each in secret), *plain]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["seed"], "is no override"),
        (["stock:seed"], "is no override"),
        (["stock:=1"], "is no override"),
        (["host:seed=1"], "there is no side 'host'"),
        (["stock:smartpad.packing=true"], "runs without smartpad"),
        (["seed:1"], "is no override"),
        (["smartpad:batching=host"], "Write smartpad.batching="),
        (["stock.seed=1"], "ends in a colon"),
        (["a.yaml", "a.yaml"], "one config or two"),
        (["b.yaml"], "Pass two of one host"),
        (["c.yaml"], "cannot read c.yaml"),
    ],
)
def test_a_bad_word_stops_before_anything_trains(config, monkeypatch, words, said):
    monkeypatch.chdir(config.parent)
    result = CliRunner().invoke(main, ["compare", "a.yaml", *words], catch_exceptions=False)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert said in result.stderr


# The command, with a stand-in for the host that returns the given runs.
SCRIPT = """
import json, sys
from smartpad_plugin.cli import main
from smartpad_plugin.compare import comparison
from smartpad_plugin.trial import driver
driver.find_spec, runs = bool, json.loads(sys.argv.pop())
comparison.run_task = lambda *_: runs.pop(0)
main.main()
"""


def command(config, *runs):
    return [
        sys.executable,
        "-c",
        SCRIPT,
        "compare",
        config,
        "--out",
        config.with_name("out"),
        json.dumps([*runs, runs[0]]),
    ]


def test_a_crash_does_not_pass_for_a_difference(config):
    result = subprocess.run(command(config, run(), {}), capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (3, "KeyError: 'steps'")


def test_an_axolotl_config_without_the_plugin_is_said_to_train_without_it(config):
    result = subprocess.run(command(config, run(), run()), capture_output=True, text=True)
    assert "`axolotl train` would run this config without smartpad" in " ".join(result.stdout.split())
    assert "would run this config without smartpad" in (config.with_name("out") / "compare.html").read_text()


def into_a_closed_pipe(words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        return subprocess.run(words, stdout=pipe, stderr=pipe).returncode


@pytest.mark.parametrize(("ours", "status", "verdict"), [(run(), 0, "same"), (run([9, 9, 9]), 1, "different")])
def test_a_closed_pipe_loses_neither_the_files_nor_the_status(config, ours, status, verdict):
    assert into_a_closed_pipe(command(config, run(), ours)) == status
    assert json.loads((config.with_name("out") / "compare.json").read_text())["verdict"]["result"] == verdict


@pytest.mark.parametrize(("words", "status"), [("plan --json", 0), ("compare seed", 2), ("compare --steps=0", 2)])
def test_a_closed_pipe_changes_no_other_status(config, words, status):
    name, word = words.split()
    assert into_a_closed_pipe([Path(sys.executable).with_name("smartpad"), name, config, word]) == status
