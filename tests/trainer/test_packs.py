"""Packs that a Trainer is handed. tests/hosts/test_packs.py has the hosts' own."""

from functools import partial

import pytest
import torch
from transformers import DataCollatorWithFlattening, DataCollatorWithPadding, TrainerCallback

from harness.compare import assert_close_in_bf16, assert_same_training, samples_in
from harness.flash import standing_in_for_flash, use_flash
from harness.models import build_model
from harness.small_gpu import forcing, noting_plans
from smartpad_plugin import ConfigError, SmartPadCollator, attach
from smartpad_plugin.data.collation.align import align_batch
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.samples.packs import PackReader, form_of, with_dense_mask_read
from smartpad_plugin.samples.rows import take_samples
from smartpad_plugin.samples.samples import Unsuitable
from smartpad_plugin.trainer.attach import attachment_of

FLATTENING = {"data_collator": DataCollatorWithFlattening()}
ATTEND = "attend to each other, as they do without smartpad"


def read(batch, apart=True, **options):
    return PackReader(0, {form_of(batch): apart}, **options).read(
        partial(take_samples, rows_per_sample=1), [with_dense_mask_read(batch)]
    )


def flattened(samples):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collate([{"input_ids": row["input_ids"]} for row in samples(3, 9, 20)])


def numbered():
    """As Axolotl's collator for models that it has patched."""
    fields = {"input_ids": [5, 6, 7, 8, 9, 0, 0], "labels": [5, 6, 7, 8, 9, -100, -100]}
    fields |= {"attention_mask": [1, 1, 2, 2, 2, 0, 0], "position_ids": [0, 1, 0, 1, 2, 0, 1]}
    return {name: torch.tensor([values]) for name, values in fields.items()}


def dense():
    numbers = numbered()["attention_mask"][0]
    visible = ((numbers == numbers[:, None]) & (numbers > 0)).tril()
    return numbered() | {"attention_mask": torch.where(visible, 0, torch.finfo().min)[None, None]}


@pytest.mark.parametrize("make", [numbered, dense])
def test_a_label_on_a_first_token_is_predicted_from_the_sample_before(make):
    found = read(make())
    assert found.tokens["input_ids"].tolist() == [5, 6, 7, 7, 8, 9]
    assert (found.labelled.tolist(), found.boundary_tokens) == ([False, True, True, False, True, True], 1)


def test_a_pack_whose_samples_see_each_other_is_one_sample_with_its_positions():
    found = read(numbered(), apart=False)
    assert (found.lengths.tolist(), found.tokens["position_ids"].tolist()) == ([[5]], [0, 1, 0, 1, 2])


@pytest.mark.parametrize(
    ("make", "name", "place", "value", "reason"),
    [
        (numbered, "attention_mask", 2, 1, "`attention_mask` has other samples"),
        (numbered, "attention_mask", 1, 0, "gaps"),
        (numbered, "labels", 6, 3, "labels on its padding"),
        (numbered, "position_ids", 4, 7, "do not count from 0"),
        (dense, "attention_mask", 3 * 7 + 1, 0, "`attention_mask` has other samples"),
        (dense, "attention_mask", 2 * 7 + 3, 0, "`attention_mask` has other samples"),
        (flattened, "cu_seq_lens_k", 1, 3, "`cu_seq_lens_k` has other samples"),
        (flattened, "seq_idx", 4, 1, "`seq_idx` has other samples"),
    ],
)
def test_fields_that_contradict_each_other_are_not_read(samples, make, name, place, value, reason):
    batch = make(samples) if make is flattened else make()
    assert len(read(batch).lengths) > 1
    batch[name].view(-1)[place] = value
    with pytest.raises(Unsuitable, match=reason):
        read(batch)


def test_a_dense_mask_overrides_a_sliding_window():
    assert read(dense(), window=3).sizes == read(numbered(), window=2).sizes == [2]
    with pytest.raises(Unsuitable, match="sliding window"):
        read(dense(), window=2)


@pytest.mark.parametrize("make", [numbered, dense, flattened])
def test_the_probes_pack_has_the_form_of_the_real_one(samples, make):
    form = form_of(make(samples) if make is flattened else make())
    made = form.made_up(torch.arange(1, 17)[None], [4, 6, 4] if form.masks_padding else [4, 8, 4])
    assert (form_of(made), read(made).sizes) == (form, [3])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_flattening_collator_gets_the_step_level(both, prompted, attention):
    options = {"options": FLATTENING | {"eval_dataset": prompted()}, "eval_strategy": "steps", "eval_steps": 4}
    stock, ours, line = both(partial(build_model, attention=attention), data=prompted(), **options)
    assert "batching = flatten" in line
    assert 2 * sum(ours.layer_lengths) < sum(stock.layer_lengths)
    assert len(ours.eval_batches) < len(stock.eval_batches)
    assert_same_training(ours, stock)


def test_with_flash_attentions_arguments(trainer, prompted):
    options = {"data_collator": DataCollatorWithFlattening(return_flash_attn_kwargs=True)}
    stock, ours = (trainer(data=prompted(), options=options) for _ in range(2))
    attach(ours.trainer)
    with standing_in_for_flash() as seen:
        for record in (stock, ours):
            use_flash(record.trainer)
            record.trainer.train()
    assert any(keys > queries for queries, keys in seen.calls)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_that_uses_its_cache_finds_no_bounds(trainer, samples, said, checkpointing, bf16):
    """Checkpointing turns the cache off, and only in training."""
    options = {"options": FLATTENING | {"eval_dataset": samples(9)}, "eval_strategy": "steps", "eval_steps": 4}
    stock, ours = (trainer(gradient_checkpointing=checkpointing, bf16=bf16, **options) for _ in range(2))
    attach(ours.trainer)
    for record in (stock, ours):
        record.trainer.model.config.use_cache = True
        record.trainer.train()
    assert any(f"{ATTEND}. `use_cache: false`" in line for line in said) != checkpointing
    assert attachment_of(ours.trainer).strategy.layout == "flatten"
    assert not [line for line in said if "keep the host's layout" in line]
    (assert_close_in_bf16 if bf16 else assert_same_training)(ours, stock)


def test_an_odd_pack_keeps_the_hosts_layout_for_its_step_alone(trainer, samples, said):
    class Spoiling(DataCollatorWithFlattening):
        drawn = 0

        def __call__(self, features):
            batch, self.drawn = super().__call__(features), self.drawn + (len(features) == 4)
            batch["position_ids"][0, 1] += self.drawn == 5
            return batch

    stock, ours = (trainer(data=samples(36), options={"data_collator": Spoiling()}, max_steps=3) for _ in range(2))
    attach(ours.trainer, tokens_per_pass=4096)
    for record in (stock, ours):
        record.trainer.train()
    assert ours.steps == [0, 1, 1, 1, 2]
    assert sum("do not count from 0" in line for line in said) == 1
    assert_same_training(ours, stock)


def test_a_pack_is_split_where_memory_is_short(both, samples):
    options = {"options": FLATTENING, "data": samples(32, 100, 200), "per_device_train_batch_size": 16, "max_steps": 2}
    stock, ours, _ = both(settings={"memory_limit": "8MB"}, gradient_accumulation_steps=1, **options)
    assert max(ours.lengths) < max(stock.lengths) / 2
    assert_same_training(ours, stock)


@pytest.mark.parametrize("reason", ["host", "callback", "neftune"])
def test_smartpads_own_packs_train_alike_by_the_step_and_by_the_micro_batch(trainer, prompted, reason):
    class Looks(TrainerCallback):
        def on_substep_end(self, *_, **__):
            pass

    merged = trainer(data=prompted(), per_device_train_batch_size=1)
    arguments = {"neftune_noise_alpha": 1e-9} if reason == "neftune" else {}
    arguments["options"] = {"callbacks": [Looks()] * (reason == "callback")}
    apart = trainer(data=prompted(), per_device_train_batch_size=1, **arguments)
    attach(merged.trainer, packing=True, max_length=320)
    attach(apart.trainer, packing=True, max_length=320, batching="host" if reason == "host" else "auto")
    for record in (merged, apart):
        record.trainer.train()
    assert len(merged.batches) < len(apart.batches)
    assert sorted(samples_in(merged.batches)) == sorted(samples_in(apart.batches))
    assert_same_training(merged, apart)


def test_padded_rows_are_refused_for_packs(trainer):
    with pytest.raises(ConfigError, match=r"`smartpad.batching: regroup` would pad the samples of packs"):
        attach(trainer(options=FLATTENING).trainer, batching="regroup")


def test_the_trainers_own_collator_decides_whether_a_pack_has_a_mask(tokenizer):
    row = {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}
    assert "attention_mask" in SmartPadCollator(tokenizer, 4, fallback=DataCollatorWithPadding(tokenizer))([row])
    assert "attention_mask" not in SmartPadCollator(tokenizer, 4)([row])


def test_aligning_leaves_an_unmasked_pack_unmasked():
    """With one 0 in the mask, FlashAttention would take the row for one sample."""
    pack, plain = (numbered() | {"attention_mask": torch.ones(1, 7, dtype=torch.long)} for _ in range(2))
    plain["position_ids"] = torch.arange(7)[None]
    for batch in (pack, plain):
        align_batch(batch, Rounding(8, 8), 0, 0, None)
    assert [int(each["attention_mask"].sum()) for each in (pack, plain)] == [8, 7]


def test_packs_that_cannot_be_flattened_stay_whole_and_skip_the_output_layer(both, lose_boundaries):
    lose_boundaries()
    stock, ours, line = both(options=FLATTENING)
    assert "batching = host" in line
    assert all(
        own["position_ids"][:, : host["position_ids"].shape[1]].equal(host["position_ids"])
        for own, host in zip(ours.batches, stock.batches, strict=True)
    )
    assert sum(ours.output_positions) < 0.85 * sum(stock.output_positions)
    assert_same_training(ours, stock)


def test_a_head_that_calls_its_decoder_itself(both):
    stock, ours, line = both(
        partial(build_model, "opt", ffn_dim=96, word_embed_proj_dim=48, dropout=0.0), options=FLATTENING
    )
    assert "batching = flatten" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("kind", ["llama", "gpt2"], ids=["the cache by name", "by position"])
@pytest.mark.parametrize("settings", [{}, {"skip_unlabelled": False, "tokens_per_pass": None}], ids=str)
def test_an_added_checkpoint_leaves_the_cache_on_and_so_a_packs_samples_together(trainer, settings, kind):
    model = partial(build_model, kind, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    stock, ours = (trainer(model(), options=FLATTENING, max_steps=2) for _ in range(2))
    attach(ours.trainer, memory_limit="1GB", **settings)
    with noting_plans() as plans, forcing(lambda ladder: ladder.checkpointed):
        for record in (stock, ours):
            record.trainer.model.config.use_cache = True
            record.trainer.train()
    assert plans[0].kept == 0
    assert_same_training(ours, stock)


CACHE_CHANGES = {
    "checkpointing begins": (False, lambda model: model.gradient_checkpointing_enable()),
    "checkpointing ends": (True, lambda model: model.gradient_checkpointing_disable()),
    "the cache is turned off": (False, lambda model: setattr(model.config, "use_cache", False)),
}


@pytest.mark.parametrize("name", CACHE_CHANGES)
def test_packs_are_read_anew_when_the_cache_changes_within_a_run(both, monkeypatch, name):
    checkpointing, change = CACHE_CHANGES[name]

    class Changes(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                change(model)

    options = {"options": FLATTENING | {"callbacks": [Changes]}, "gradient_checkpointing": checkpointing}
    stock, ours, _ = both(use_cache=True, **options)
    assert ours.flattened
    assert_same_training(ours, stock)
    monkeypatch.setattr("smartpad_plugin.trainer.steps.prober.uses_cache", lambda *_: None)
    monkeypatch.setattr("smartpad_plugin.inspection.changes._OF_MODULES", ())
    with pytest.raises(AssertionError):
        assert_same_training(both(use_cache=True, **options)[1], stock)
