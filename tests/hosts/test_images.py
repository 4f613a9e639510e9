"""Images and video in the real host, through real processors. `make test-sweep` runs every combination."""

import os
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from harness.compare import assert_same_rewards, assert_same_training
from harness.families import CHAT_TEMPLATES, TEMPLATES, save_family
from harness.foretold import assert_as_forecast, forecast_of
from harness.hosts import HOST
from harness.memory import Peak
from harness.vision import save_conversations
from smartpad_plugin.patching import around
from smartpad_plugin.samples.media import Media, Parts, with_parts_joined
from tests.hosts.rank_jobs import WithFlash

pytestmark = pytest.mark.usefixtures("reference_kernels")

IMAGES = [0, 1, 3, 1, 0, 0, 0, 0, 2, 1, 0, 1, 1, 0, 2, 1]
SWEEP = os.environ.get("SMARTPAD_SWEEP")
DAILY = [("qwen3_vl", "full", 4), ("gemma3", "lora", 1), ("gemma4", "full", 4), ("qwen3_5", "lora", 4)]
CASES = list(product(TEMPLATES, ["full", "lora"], [1, 4])) if SWEEP else DAILY
STAGES = ["vision", "dpo"] if HOST == "llamafactory" else ["vision"]
FORECASTS = list(product(TEMPLATES, [2], STAGES)) if SWEEP else [("qwen3_vl", 2, "vision")]
TRAINS_TOWER = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    model = cache(lambda family: save_family(tmp_path_factory.mktemp("family"), family))
    rows = cache(lambda videos: save_conversations(tmp_path_factory.mktemp("images"), IMAGES, videos))

    def make_job(family, tuning, size, stage="vision", videos=(), budget=4096, **options):
        targets = ["per_layer_projection"] if family == "gemma4" else ["q_proj", "up_proj"]
        own = {"template": TEMPLATES[family], "lora_target": ",".join(targets), "disable_shuffling": True}
        other = {"chat_template": CHAT_TEMPLATES[family], "lora_target_linear": False, "lora_target_modules": targets}
        options |= {"llamafactory": own | (TRAINS_TOWER if tuning == "full" else {}), "axolotl": other}
        options |= {"micro_batch": size, "accumulation": 8 // size, "steps": 2, "learning_rate": 0.01}
        options |= {"lora": tuning == "lora", "checkpointing": tuning == "lora", "media": True, "max_length": 1024}
        keys = {"smartpad": {"tokens_per_pass": budget, "share_prefixes": True}}
        return job(stage, model=model(family), data=rows(videos), keys=keys if budget else {}, **options)

    return make_job


@pytest.fixture(scope="module")
def stock(make):
    return cache(lambda *case, **options: make(*case, budget=None, stock=True, **options).run())


def assert_flat_with_images(record):
    assert [len(batch["input_ids"]) for batch in record.layer_batches] == [1] * len(record.batches)
    assert any("pixel_values" in batch for batch in record.layer_batches)
    assert record.padding < 0.03


@pytest.mark.parametrize(("family", "tuning", "size"), CASES)
def test_the_training_is_the_stock_hosts(make, stock, family, tuning, size):
    job = make(family, tuning, size)
    ours, host = job.run(), stock(family, tuning, size)
    assert len(ours.batches) == 2
    assert_flat_with_images(ours)
    assert_same_training(ours, host)
    assert job.report()["stock_positions"] == sum(batch["input_ids"].numel() for batch in host.batches)


def test_the_budget_counts_the_towers_patches(make, stock):
    ours = make(*DAILY[0], budget=400).run()
    patches = [len(batch.get("pixel_values", ())) for batch in ours.layer_batches]
    held = [int(batch["attention_mask"].sum()) for batch in ours.layer_batches]
    assert max(map(sum, zip(held, patches, strict=True))) <= 400
    assert sum(patches) > 256
    assert_same_training(ours, stock(*DAILY[0]))


@pytest.mark.parametrize(("family", "size", "stage"), FORECASTS)
def test_plan_foretells_the_passes(make, tmp_path, family, size, stage):
    epoch = make(family, "lora", size, stage, budget=800 if stage == "dpo" else 400)
    planned = forecast_of(epoch.write_config(), tmp_path)
    epoch.run()
    report = epoch.report()
    assert report["last_step"] < report["passes"] != report["stock_passes"]
    assert_as_forecast(planned, report)


def test_flash_attention_gets_the_boundaries_and_the_tower_does_not(make, stock):
    ours = WithFlash(make(*DAILY[0])).run()
    with_images = [batch for batch in ours.layer_batches if "pixel_values" in batch]
    assert (len(ours.batches), any("cu_seq_lens_q" in batch for batch in with_images)) == (2, False)
    assert_same_training(ours, stock(*DAILY[0]))


@pytest.fixture
def swap_images(monkeypatch):
    held_by = Media.held_by
    monkeypatch.setattr(Media, "held_by", lambda *args: held_by(*args)[::-1])


def test_the_control_with_swapped_images_fails(make, stock, swap_images, blind):
    blind()
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(make(*DAILY[0]).run(), stock(*DAILY[0]))


def test_the_probe_finds_swapped_images_and_leaves_them_to_the_host(make, stock, swap_images, said):
    ours = make(*DAILY[0]).run()
    assert any("with images or video, in the probe" in line for line in said)
    assert_same_training(ours, stock(*DAILY[0]))


def test_the_control_whose_images_attend_one_way_fails(make, stock, monkeypatch, blind):
    blind()
    monkeypatch.setattr(Media, "both_ways", property(lambda _: False, lambda *_: None), raising=False)
    monkeypatch.setattr(Media, "inputs", without_types(Media.inputs))
    with pytest.raises(AssertionError):
        assert_same_training(make(*DAILY[1]).run(), stock(*DAILY[1]))


def without_types(inputs):
    return lambda media, *args: inputs(replace(media, types={}), *args)


# Axolotl's preference data is text, and it reads video only through a decoder of its own.
@pytest.mark.parametrize("family", TEMPLATES if SWEEP else ["llava"])
@pytest.mark.only_llamafactory
def test_dpo_runs_the_tower_once_for_a_pair(make, stock, family):
    ours, host = make(family, "full", 4, "dpo").run(), stock(family, "full", 4, "dpo")
    images = [sum(len(batch.get("pixel_values", ())) for batch in each.layer_batches) for each in (ours, host)]
    assert images[0] < 0.6 * images[1] or family in ("gemma3", "gemma4", "qwen3_5")
    assert_flat_with_images(ours)
    assert_same_training(ours, host)
    assert_same_rewards(ours, host)


@pytest.mark.only_llamafactory
def test_the_control_that_shares_different_images_fails(make, stock, monkeypatch, blind):
    blind()
    monkeypatch.setattr(Media, "contents", lambda media, ids: 0 * ids)
    with pytest.raises(AssertionError):
        assert_same_training(make("llava", "full", 4, "dpo").run(), stock("llava", "full", 4, "dpo"))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"] if SWEEP else ["qwen2_5_vl"])
@pytest.mark.only_llamafactory
def test_video_beside_images_with_evaluation(make, stock, family):
    options = {"videos": range(0, 16, 2), "evaluate": True}
    ours = make(family, "lora", 1, **options).run()
    assert any({"pixel_values", "pixel_values_videos"} <= batch.keys() for batch in ours.layer_batches)
    assert len(ours.batches) == 2
    assert_flat_with_images(ours)
    assert_same_training(ours, stock(family, "lora", 1, **options))


@pytest.mark.parametrize(
    ("family", "tuning", "size"), CASES if SWEEP else [("qwen3_vl", "full", 1), ("gemma3", "lora", 4)]
)
def test_the_peak_is_at_most_a_tenth_above_the_hosts(make, monkeypatch, family, tuning, size):
    """Under the defaults, with the probe's memory and without the weights'.

    A pass that joins several images holds a copy of their pixels, which is much beside so small a tower.
    """
    peaks, copies = [], [0]

    def join(inputs):
        copies.extend(sum(each.nbytes for each in own) for own in inputs.values() if isinstance(own, Parts) and own[1:])
        return with_parts_joined(inputs)

    monkeypatch.setattr("smartpad_plugin.models.runner.with_parts_joined", join)

    def measure(train, *args, **kwargs):
        with Peak() as peak:
            result = train(*args, **kwargs)
        peaks.append(peak.most)
        return result

    for stock in (True, False):
        record = make(family, tuning, size, budget=None, stock=stock).run(
            lambda trainer: around(trainer, "_inner_training_loop", measure)
        )
    assert record.flattened
    assert peaks[1] - max(copies) <= 1.1 * peaks[0]
