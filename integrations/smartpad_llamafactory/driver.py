"""Runs LLaMA-Factory for `smartpad plan --data` and `smartpad compare`."""

import pickle
import sys
from collections.abc import Mapping
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from smartpad_plugin.config.values import Keys
from smartpad_plugin.data.collation.fields import IGNORE_INDEX
from smartpad_plugin.data.lengths import label_counts, row_ids, row_lengths
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.trial.driver import MOST_STREAMED, MediaInfo, Packed, Tokenised, shuffled, without_keys

from .keys import DEFAULT_MICRO_BATCH, holds_data, isolation_hint

_DEFAULT_SEED = 42
_SERVICES = ("hub_", "push_to_hub", "swanlab_", "use_swanlab", "trackio_", "ray_")
_SCHEDULES = ("resume_from", "load_best_model", "early_stopping", "eval_on_start", "do_predict")
_LOGS = ("logging_dir", "profiler")


class _Loaded(NamedTuple):
    data: Any
    tokenizer: Any
    processor: Any
    template: Any
    model_args: Any


class LlamaFactory:
    package = "llamafactory"

    def output_dir(self, config: Mapping[str, Any]) -> str | None:
        return Keys(config).text("output_dir")

    def without_packing(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {**config, "packing": False, "neat_packing": False}

    def tokenise(self, config: Mapping[str, Any], limit: int, folder: Path) -> Tokenised:
        loaded = _load({**config, "cutoff_len": limit}, folder)
        lengths = row_lengths(loaded.data, None, MOST_STREAMED)[0]
        ids, labels = row_ids(loaded.data, len(lengths)), label_counts(loaded.data, len(lengths))
        media = _media_info(loaded, len(lengths)) if loaded.processor else None
        return Tokenised(lengths, 0, _seed(config), ids, labels, media)

    def packed(self, config: Mapping[str, Any], samples: Tokenised, folder: Path) -> Packed:
        data, tokenizer, *_ = _load(config, folder)
        keys = Keys(config)
        apart = not isolation_hint(keys, (keys.text("stage") or "sft").lower())
        rows = [_pack_of(row, tokenizer.pad_token_id, apart) for row in islice(data, MOST_STREAMED)]
        if not rows:
            raise ConfigError("the data does not fill one of the host's packs. Lower `cutoff_len`.")
        rows = [rows[index] for index in shuffled(len(rows), samples.seed)]
        starts = np.arange(0, len(rows), keys.count("per_device_train_batch_size") or DEFAULT_MICRO_BATCH)
        ids, widths = (
            [sample for own, _ in rows for sample in own],
            np.maximum.reduceat([width for _, width in rows], starts),
        )
        tokens, sizes = np.add.reduceat([(sum(map(len, own)), len(own)) for own, _ in rows], starts).T
        taken = Tokenised(np.array([[len(sample)] for sample in ids]), ids=ids)
        return Packed(tokens, np.diff(starts, append=len(rows)), widths, sizes, taken)

    def trial_config(self, config: Mapping[str, Any], steps: int, folder: Path) -> dict[str, Any]:
        return {
            **without_keys(_reading_only(config), *_SERVICES, *_SCHEDULES, *_LOGS),
            "output_dir": str(folder / "out"),
            "do_train": True,
            "max_steps": steps,
            "logging_strategy": "steps",
            "logging_steps": 1,
            "save_strategy": "no",
            "eval_strategy": "no",
            "report_to": "none",
            "disable_tqdm": False,
        }

    def train(self, config: Path) -> None:
        from llamafactory.train.tuner import run_exp

        sys.argv = [sys.argv[0], str(config)]
        run_exp()


def _load(config: Mapping[str, Any], folder: Path) -> _Loaded:
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments, ModelArguments
    from llamafactory.model import load_tokenizer
    from transformers import HfArgumentParser, Seq2SeqTrainingArguments

    keys = Keys(config)
    stage = (keys.text("stage") or "sft").lower().replace("dpo", "rm")
    given = {**_reading_only(config), "packing": keys.flag("packing", default=stage == "pt")}
    # The training arguments are left out, since they may ask for a GPU.
    model_args, data_args = HfArgumentParser((ModelArguments, DataArguments)).parse_dict(given, allow_extra_keys=True)
    if stage == "pt" and not keys.given("packing"):  # The host takes 1 off only where the key is set.
        data_args.cutoff_len += 1
    seed = int(keys.text("seed") or _DEFAULT_SEED)
    training_args = Seq2SeqTrainingArguments(str(folder), seed=seed, use_cpu=True, report_to="none")
    loaded = load_tokenizer(model_args)
    template = get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
    data = get_dataset(template, model_args, data_args, training_args, stage, **loaded)["train_dataset"]
    return _Loaded(data, loaded["tokenizer"], loaded["processor"], template, model_args)


def _media_info(loaded: _Loaded, samples: int) -> MediaInfo:
    from llamafactory.data import MultiModalDataCollatorForSeq2Seq
    from llamafactory.model import load_config

    def media(sample: Mapping[str, Any]) -> dict[str, Any]:
        return {name: sample[name] for name in ("images", "videos", "audios") if sample.get(name)}

    def blank(given: Mapping[str, Any]) -> int:
        batch = collator([{"input_ids": [0], "attention_mask": [1], "labels": [0], **given}])
        return int(batch["input_ids"].numel()) - 1

    collator = MultiModalDataCollatorForSeq2Seq(loaded.tokenizer, template=loaded.template, processor=loaded.processor)
    of_samples = map(media, islice(loaded.data, samples))
    contents = [sha256(pickle.dumps(given)).digest() if given else b"" for given in of_samples]
    first = next(filter(None, map(media, islice(loaded.data, samples))), {})
    return MediaInfo(load_config(loaded.model_args), contents, (blank({}), blank(first)))


def _seed(config: Mapping[str, Any]) -> int | None:
    keys = Keys(config)
    in_order = keys.first_set("streaming", "disable_shuffling")
    return None if in_order else int(keys.text("data_seed") or keys.text("seed") or _DEFAULT_SEED)


def _pack_of(row: Mapping[str, Any], pad_id: int, apart: bool) -> tuple[list[Any], int]:
    """The ids of its samples, and its width. The host fills it with unlabelled pad ids, which it may not mask."""
    ids = np.asarray(row["input_ids"], np.int32)
    real = (ids != pad_id) | (np.asarray(row.get("labels", ids)) != IGNORE_INDEX)
    length = len(ids) - int(real[::-1].argmax())
    starts: Any = (
        np.flatnonzero(np.asarray(row["position_ids"][:length]) == 0)[1:] if apart and "position_ids" in row else []
    )
    return np.split(ids[:length], starts), len(ids)


def _reading_only(config: Mapping[str, Any]) -> dict[str, Any]:
    saved = holds_data(Keys(config).text("tokenized_path"))
    return {key: value for key, value in config.items() if key != "tokenized_path" or saved}
