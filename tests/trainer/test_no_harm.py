"""A run that trains without smartpad learns the same with its defaults, whatever it is made of."""

from dataclasses import dataclass, replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
    default_data_collator,
)

from harness.compare import assert_same_training
from harness.models import build_model
from smartpad_plugin import attach, read_only

EOS = 2
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


@dataclass(frozen=True)
class Case:
    model: str
    collator: str
    host_multiple: int | None
    side: str
    pad_id: int
    loss: str
    field: str | None
    micro_batch: int
    accumulation: int
    lengths: list[int]
    unrecognised: str | None
    when: str


def cutting(trainer, inputs):
    return {name: each[:, :41] for name, each in Trainer._prepare_inputs(trainer, inputs).items()}


def weigh_eos(trainer):
    stock = trainer.model.loss_function
    trainer.model.loss_function = lambda logits, labels, **options: stock(
        logits, labels.where(labels != EOS, 5), **options
    )


def callback(trainer, event, act):
    trainer.add_callback(type("Own", (TrainerCallback,), {event: lambda *_, **__: (act(), None)[1]}))


def clip(trainer):
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)


def embedding(trainer):
    return trainer.model.get_input_embeddings()


UNRECOGNISED = {
    "an override": lambda t: setattr(t, "__class__", type("Own", (type(t),), {"_prepare_inputs": cutting})),
    "a loss function": weigh_eos,
    "a callback for each micro-batch": lambda t: callback(t, "on_substep_end", lambda: clip(t)),
    "a callback for each step": lambda t: callback(t, "on_pre_optimizer_step", lambda: clip(t)),
    "a hook that looks": lambda t: embedding(t).register_forward_hook(
        read_only(lambda _, __, out: [].append(out.shape))
    ),
    "a hook on the logits": lambda t: t.model.lm_head.register_forward_hook(lambda _, __, out: out / 2),
    "a hook on the states": lambda t: embedding(t).register_forward_hook(lambda _, __, out: out.cumsum(1)),
    "a hook on a weight": lambda t: embedding(t).weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
}

# The usual choices come twice, so that many runs get a layout.
CASES = st.builds(
    Case,
    model=st.sampled_from(list(MODELS)),
    collator=st.sampled_from(["seq2seq", "seq2seq", "language", "subclass", "function", "padded", "flattening"]),
    host_multiple=st.sampled_from([None, 5, 8]),
    side=st.sampled_from(["right", "left"]),
    pad_id=st.sampled_from([0, EOS, 9]),
    loss=st.sampled_from(["model", "model", "model", "every position", "function", "smoothed", "neftune"]),
    field=st.sampled_from([None, None, None, "per token", "per sample", "positions"]),
    micro_batch=st.integers(1, 4),
    accumulation=st.integers(1, 3),
    lengths=st.lists(st.integers(3, 40), min_size=5, max_size=14),
    unrecognised=st.sampled_from([None, None, *UNRECOGNISED]),
    when=st.sampled_from(["before attaching", "after attaching", "in a step", "between two calls"]),
)


class Subclass(DataCollatorForSeq2Seq):
    def __call__(self, rows):
        batch = super().__call__(rows)
        batch["labels"][:, -1] = 7
        return batch


def collator_of(case, tokenizer):
    rounds = {"pad_to_multiple_of": case.host_multiple}
    plain = DataCollatorForSeq2Seq(tokenizer, **rounds)
    collate = {
        "seq2seq": plain,
        "language": DataCollatorForLanguageModeling(tokenizer, mlm=False, **rounds),
        "language, by length": lambda rows: plain([{**row, "labels": row["input_ids"]} for row in rows]),
        "subclass": Subclass(tokenizer, **rounds),
        "function": lambda rows: dict(plain(rows)),
        "padded": default_data_collator,
        "flattening": DataCollatorWithFlattening(),
    }[case.collator]
    if case.field is None:
        return collate

    def with_field(rows):
        batch = collate(rows)
        count, width = batch["input_ids"].shape
        if case.field == "positions":
            return {**batch, "position_ids": 3 + torch.arange(width).repeat(count, 1)}
        return {**batch, "extra": torch.rand(count, width if case.field == "per token" else case.lengths[0])}

    return with_field


def rows_of(case):
    rows = []
    for index, length in enumerate(case.lengths):
        ids = [*(10 + (31 * index + 7 * at) % 300 for at in range(length - 1)), EOS]
        row = {"input_ids": ids, "attention_mask": [1] * length, "labels": [-100] * (index % 3) + ids[index % 3 :]}
        if case.collator == "padded":
            fills = {"input_ids": [case.pad_id], "attention_mask": [0], "labels": [-100]}
            fills = {name: fill * (41 - length) for name, fill in fills.items()}
            row = {
                name: fills[name] + each if case.side == "left" else each + fills[name] for name, each in row.items()
            }
        rows.append({"input_ids": ids} if case.collator.startswith("language") else row)
    return rows


class OverEveryPosition(Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).logits.pow(2).mean() * inputs.get("extra", torch.ones(1)).mean()


LOSSES = {
    "model": {},
    "every position": {"cls": OverEveryPosition},
    "function": {"compute_loss_func": lambda output, labels, **_: output.logits.logsumexp(-1).mean()},
    "smoothed": {"label_smoothing_factor": 0.1},
    "neftune": {"neftune_noise_alpha": 10},
}


def fixed(case, said):
    """The run without the faults that smartpad says it has fixed."""
    if any("Every real EOS keeps its label" in line for line in said):
        case = replace(case, collator="language, by length")
    return replace(case, side="right") if any("padded on the right" in line for line in said) else case


def test_any_run_learns_the_same(trainer, tokenizer, said):
    layouts = []

    def train(case, active):
        tokenizer.padding_side, tokenizer.pad_token_id = case.side, case.pad_id
        arguments = dict(LOSSES[case.loss])
        options = {"data_collator": collator_of(case, tokenizer)}
        options["compute_loss_func"] = arguments.pop("compute_loss_func", None)
        arguments |= {"per_device_train_batch_size": case.micro_batch, "gradient_accumulation_steps": case.accumulation}
        model = build_model(case.model, num_hidden_layers=1, **MODELS[case.model])
        record = trainer(model, rows_of(case), options=options, max_steps=2, **arguments)
        own = record.trainer

        def change(now):
            if case.unrecognised and case.when == now:
                UNRECOGNISED[case.unrecognised](own)

        change("before attaching")
        if active:
            attach(own)
        change("after attaching")
        callback(own, "on_step_begin", lambda: own.state.global_step == 1 and change("in a step"))
        own.train()
        if case.when == "between two calls":
            change(case.when)
            own.train()
        return record

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(CASES)
    def check(case):
        said.clear()
        # A run whose left padding is fixed only for its first steps has no stock run to compare with.
        case = case if case.when.endswith("attaching") else replace(case, side="right")
        ours = train(case, active=True)
        layouts.append(any("batching = flatten" in line for line in said))
        assert_same_training(ours, train(fixed(case, said), active=False))

    check()
    assert 0.1 < sum(layouts) / len(layouts) < 0.9
