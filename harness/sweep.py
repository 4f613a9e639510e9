"""Trains one type of model with and without smartpad, and says what came of it."""

import logging
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments

from smartpad_plugin import attach, read_only

from .shrink import tiny_model
from .shrink_rules import BOS, EOS, LONGEST, PAD, VOCABULARY
from .watch import in_probe

LENGTHS = (LONGEST, 9, 43, 58, 27, 35, 5, 70, 31, 66, 22, 49, 13, 74, 38, 53)
TOLERANCE = 1e-4
"""For the loss and the gradient norm."""
UPDATE_TOLERANCE = 1e-3
NOT_SHRUNK, NOT_TRAINED = "not shrunk", "not trained"

_FIRST_WORD = 10
_ARGUMENTS = {
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2},
    **{"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"},
    **{"logging_steps": 1, "logging_nan_inf_filter": False, "save_strategy": "no"},
    **{"use_cpu": True, "report_to": "none", "disable_tqdm": True},
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    """The layout that smartpad logged, or NOT_SHRUNK or NOT_TRAINED. Empty if smartpad crashed."""
    reason: str = ""
    faults: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        """Without smartpad."""
        return self.kind not in (NOT_SHRUNK, NOT_TRAINED)


@dataclass
class Training(TrainerCallback):
    """Watches the passes that train."""

    passes: list[torch.Tensor] = field(default_factory=list)
    """The ids that the model got."""
    logged: dict[str, torch.Tensor] = field(default_factory=dict)
    update: torch.Tensor = field(default_factory=lambda: torch.zeros(0))
    layout_line: str = ""

    def on_step_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self._hook = model.register_forward_pre_hook(read_only(self._note), with_kwargs=True)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._hook.remove()

    def _note(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if not in_probe():
            self.passes.append(args[0] if args else kwargs["input_ids"])

    @property
    def groups(self) -> list[list[int]]:
        """The samples of each pass, known by their lengths."""
        return [sorted(length for row in ids for length in _sample_lengths(row)) for ids in self.passes]

    @property
    def padding(self) -> int:
        return sum(int((ids == PAD).sum()) for ids in self.passes)


def try_type(model_type: str) -> Outcome:
    try:
        model = tiny_model(model_type)
    except Exception as error:
        return Outcome(NOT_SHRUNK, _describe(error))
    try:
        stock = train(model)
    except Exception as error:
        return Outcome(NOT_TRAINED, _describe(error))
    if not 0 < stock.update.norm() < torch.inf:
        return Outcome(NOT_TRAINED, "the update is zero or not finite")

    chosen, faults = ("", ""), []
    for batching in ("auto", "host"):
        try:
            ours = train(tiny_model(model_type), {} if batching == "auto" else {"batching": batching})
        except Exception as error:
            faults.append(f"batching: {batching} crashes with {_describe(error)}")
            continue
        layout, reason = _read(ours.layout_line)
        chosen = (layout, reason) if batching == "auto" else chosen
        found = [*differences(ours, stock), *unmet_layout(layout, ours, stock)]
        faults += [f"batching: {batching} gives {layout}, and {each}" for each in found]
    return Outcome(*chosen, tuple(faults))


def train(model: Any, settings: dict[str, Any] | None = None) -> Training:
    """Without smartpad if there are no settings, not even empty ones."""
    training, tokenizer, before = Training(), _tokenizer(), _weights(model)
    with tempfile.TemporaryDirectory() as folder, _smartpad_log() as lines:
        trainer = Trainer(
            model,
            TrainingArguments(folder, **_ARGUMENTS),
            DataCollatorForSeq2Seq(tokenizer),
            _samples(),
            processing_class=tokenizer,
            callbacks=[training],
        )
        if settings is not None:
            attach(trainer, **settings)
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    training.logged = {key: torch.tensor([float(step[key]) for step in steps]) for key in ("loss", "grad_norm")}
    training.update = _weights(model) - before
    training.layout_line = next((line for line in reversed(lines) if "batching = " in line), "")
    return training


def differences(ours: Training, stock: Training) -> Iterator[str]:
    """The updates are compared because the weights would hide an error: they are far larger."""
    for key, expected in stock.logged.items():
        if not torch.allclose(ours.logged[key], expected, rtol=TOLERANCE, atol=0):
            yield f"{key} is {ours.logged[key].tolist()}, not {expected.tolist()}"
    error = (ours.update - stock.update).norm() / stock.update.norm()
    if not error <= UPDATE_TOLERANCE:
        yield f"the update is off by {error:.1e} of its size"


def unmet_layout(layout: str, ours: Training, stock: Training) -> Iterator[str]:
    """How the model's inputs differ from what the logged layout promises."""
    if sorted(length for group in ours.groups for length in group) != sorted(LENGTHS):
        yield f"the model did not get each sample once: {ours.groups}"
    rows = [len(ids) for ids in ours.passes]
    one_sample_a_row = rows == [len(group) for group in ours.groups]
    took_effect = {
        "flatten": set(rows) == {1} and not one_sample_a_row,
        "regroup": one_sample_a_row and sorted(ours.groups) != sorted(stock.groups) and ours.padding < stock.padding,
        "host": one_sample_a_row and ours.groups == stock.groups,
    }
    if not took_effect[layout]:
        yield f"it took no effect: the passes held {ours.groups} in {rows} rows"


def _samples() -> list[dict[str, list[int]]]:
    """EOS ends each sample and stands nowhere else, so that samples can be told apart in any layout."""
    rng = random.Random(0)
    texts = [[*(rng.randrange(_FIRST_WORD, VOCABULARY) for _ in range(length - 1)), EOS] for length in LENGTHS]
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]}
        for ids in texts
    ]


def _sample_lengths(row: torch.Tensor) -> list[int]:
    ends = (row[row != PAD] == EOS).nonzero()[:, 0] + 1
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def _tokenizer() -> PreTrainedTokenizerFast:
    special = {PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
    words = {special.get(index, str(index)): index for index in range(VOCABULARY)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, unk_token=special[BOS])),
        pad_token=special[PAD],
        eos_token=special[EOS],
        bos_token=special[BOS],
        model_input_names=["input_ids", "attention_mask"],
    )


def _weights(model: Any) -> torch.Tensor:
    return torch.cat([weight.detach().flatten().double() for weight in model.parameters()])


@contextmanager
def _smartpad_log() -> Iterator[list[str]]:
    lines: list[str] = []
    logger, handler = logging.getLogger("transformers.smartpad"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _read(line: str) -> tuple[str, str]:
    """The layout in smartpad's line, and why it is not a better one."""
    layout, rest = re.search(r"batching = (\w+)(.*)", line, re.DOTALL).groups()
    reason = re.search(r"^: (.*)" if layout == "host" else r"\(no flattening: (.*)\)", rest, re.DOTALL)
    return layout, reason[1] if reason else ""


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
