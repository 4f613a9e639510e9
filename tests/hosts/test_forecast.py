"""`smartpad plan --data` against the report of a real epoch."""

import re
from dataclasses import replace

import pytest
import torch

from harness import data
from harness.compare import assert_same_training
from harness.foretold import assert_as_forecast, forecast_of
from harness.hosts import HOST, ONE_EPOCH
from harness.models import save_model
from smartpad_plugin import ConfigError
from smartpad_plugin.cli import plan
from smartpad_plugin.config.files import load_config
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.step.sizes import MOST_SIZES
from smartpad_plugin.trainer.memory.gauges import held_by

CASES = {
    "1 × 8": {"micro_batch": 1, "accumulation": 8},
    "a set budget": {"keys": {"smartpad": {"tokens_per_pass": 600}}},
    "dpo": {"stage": "dpo", "micro_batch": 1, "accumulation": 8},
    "packing": {"llamafactory": {"neat_packing": True}, "axolotl": {"sample_packing": True}, "micro_batch": 2},
}
CASES |= {
    "llamafactory": {"pretraining": {"stage": "pt", "max_length": 128}},
    "axolotl": {"pad_to_sequence_len": {"axolotl": {"pad_to_sequence_len": True}}},
}[HOST]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("forecast") / "rows.json", data.preferences(160))


@pytest.mark.parametrize("name", CASES)
def test_passes_and_padding_are_a_real_epochs(job, rows, tmp_path, name):
    epoch = job(data=rows, learning_rate=1e-3, **CASES[name])
    epoch = replace(epoch, keys=epoch.keys | ONE_EPOCH[HOST])
    planned = forecast_of(epoch.write_config(), tmp_path)
    epoch.run()
    assert_as_forecast(planned, epoch.report())
    if name == "packing":
        today, *others = planned["data"]["layouts"]
        flat = next(each for each in others if each["layout"] == planned["data"]["without_packing"]["layout"])
        assert today["samples_per_step"] > 2 * 2
        assert flat["samples_per_step"] == pytest.approx(today["samples_per_step"], rel=0.15)
        assert today["padding_share"] < 0.15
        assert {"padding", "logits"} <= set(planned["gains"])


@pytest.mark.parametrize(("accumulation", "layout"), [(1, "host"), (16, "flatten")])
def test_the_lengths_decide_for_a_compiled_model_as_in_training(job, tmp_path, accumulation, layout):
    rows = data.write(tmp_path / "uneven.json", data.instructions(160, scale=30))
    epoch = job(data=rows, micro_batch=1, accumulation=accumulation, keys={"torch_compile": True, **ONE_EPOCH[HOST]})
    planned = forecast_of(epoch.write_config(), tmp_path)
    with torch._dynamo.config.patch(disable=True):
        assert (len(set(epoch.run().lengths)) <= MOST_SIZES) == (layout == "flatten")
    assert (planned["batching"], planned["data"]["expected"]) == (layout, layout)
    assert ("More `gradient_accumulation_steps`" in planned["verdict"]) == (layout == "host")
    assert_as_forecast(planned, epoch.report())


def test_the_limit_that_the_warning_names_keeps_the_data(job, rows, tmp_path):
    def warnings(limit):
        planned = forecast_of(job("dpo", data=rows, max_length=limit).write_config(), tmp_path)
        return [line for line in planned["warnings"] if "lost at the length limit" in line]

    (warning,) = warnings(32)
    assert ("samples are dropped" in warning) == (HOST == "axolotl")
    assert warnings(int(re.search(r"to (\d+) to keep 99%", warning)[1])) == []


def test_the_report_and_the_last_line_say_what_the_stock_host_takes(job, said):
    ours = job(keys={"smartpad": {"share_prefixes": False}})
    record, stock = ours.run(), job(stock=True).run()
    report = ours.report()
    for prefix, each in (("", record), ("stock_", stock)):
        assert report[f"{prefix}passes"] == len(each.batches)
        assert report[f"{prefix}positions"] == sum(batch["input_ids"].numel() for batch in each.layer_batches)
    assert report["declined"] == {"share": "`share_prefixes: false` is set"}
    assert report["logits"] == report["supervised_tokens"]
    share, parts = re.fullmatch(
        r"INFO smartpad: this run did (\d+)% of the stock host's work: (.*)\.", said[-1]
    ).groups()
    assert (
        100 * report["logits"] / report["stock_positions"]
        < int(share)
        < 100 * report["positions"] / report["stock_positions"]
    )
    assert parts.split("; ") == [
        f"{report['positions']:,} positions in place of {report['stock_positions']:,}",
        f"logits at {report['logits']:,} in place of {report['stock_positions']:,}",
        *[f"{report['passes']} passes in place of 6"] * (report["passes"] != 6),
    ]


def test_start_up_logs_four_lines_and_the_report_has_the_rest(job, said):
    ours = job(checkpointing=True, keys={"smartpad": {"memory_limit": "4GB"}})
    ours.run()
    *start, last = (line.removeprefix("INFO smartpad: ") for line in said if not line.startswith("DEBUG"))
    begins = "removes the padding", "pad_to_multiple_of = 16", "  attention heads: 12", "the probe passed"
    assert [line[: len(begin)] for line, begin in zip(start, begins, strict=True)] == list(begins)
    assert re.search(r"; \d\d?% of the layers recomputed in place of 100%", last)
    report = ours.report()
    assert {line.strip() for line in (*report["plan"]["reasons"][1:], *report["features"])} <= {
        line.removeprefix("DEBUG smartpad: ").strip() for line in said
    }


@pytest.mark.parametrize("keys", [{}, {"neftune_noise_alpha": 5}], ids=["gains", "declined"])
def test_the_log_begins_with_what_plan_says(job, said, keys):
    ours = job(keys=keys, steps=1)
    verdict = plan.planned(create_manager(), load_config(ours.write_config()), {})["verdict"]
    ours.run()
    assert said[0] == f"INFO smartpad: {verdict.removeprefix('smartpad ')}"
    assert ("will not make this run faster" in said[0]) == bool(keys)


def test_the_last_line_says_why_something_saved_nothing(job, said):
    job(checkpointing=True, steps=1).run()
    assert "Neither a GPU nor `smartpad.memory_limit` showed spare memory" in said[-1]
    job(checkpointing=True, steps=3, keys={"smartpad": {"memory_limit": "4GB"}}).run()
    assert "spare memory" not in said[-1]


@pytest.mark.only_axolotl
def test_a_reward_model_is_laid_out_unless_the_user_keeps_the_hosts_batches(job):
    options = {"stage": "rm", "learning_rate": 0.005, "steps": 2}
    ours, stock = job(**options).run(), job(stock=True, **options).run()
    assert (ours.flattened, set(stock.lengths)) == (True, {512})
    assert_same_training(ours, stock)
    assert set(job(keys={"smartpad": {"batching": "host"}}, **options).run().lengths) == {512}


WEIGHTS = {"rank 256": {"lora": True, "llamafactory": {"lora_rank": 256}, "axolotl": {"lora_r": 256}}, "full": {}}
if HOST == "axolotl":
    WEIGHTS["qlora"] = {"lora": True, "axolotl": {"adapter": "qlora", "load_in_4bit": True}}


@pytest.mark.parametrize("name", WEIGHTS)
def test_plan_counts_the_weights_that_the_host_holds(job, tmp_path, name):
    shape = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3}
    model = save_model(tmp_path / "model", data.instructions(8), **shape)
    made = job(model=model, steps=1, micro_batch=1, accumulation=1, optimizer="adamw_torch", **WEIGHTS[name])
    counted = plan.planned(create_manager(), load_config(made.write_config()), {}, gpus=[2**34])["memory"][
        "weight_bytes"
    ]
    trainer = made.run().trainer
    gradients = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    assert counted == pytest.approx(held_by(trainer, []) + gradients, rel=0.03)


@pytest.mark.parametrize(("key", "right"), [("memory_limit", "in the block"), ("smart_pad", "Did you mean `smartpad`")])
def test_a_slip_stops_the_training_with_the_right_spelling(job, key, right):
    with pytest.raises(ConfigError, match=f"`{key}`.*{right}"):
        job(keys={key: "4GB"}).run()


@pytest.mark.only_axolotl
def test_so_does_a_plugin_in_the_wrong_case(job):
    with pytest.raises(ConfigError, match=r"Write `smartpad_axolotl\.SmartPadPlugin`"):
        job(axolotl={"plugins": ["smartpad_axolotl.SmartpadPlugin"]}).run()
