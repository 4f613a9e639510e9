"""Runs LLaMA-Factory for `smartpad plan --data` and `smartpad compare`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smartpad_plugin.config.values import Keys
from smartpad_plugin.data.lengths import row_ids, row_lengths
from smartpad_plugin.trial.driver import MOST_STREAMED, Tokenised, without_keys

from .facts import holds_data

_SERVICES = ("hub_", "push_to_hub", "swanlab_", "use_swanlab", "trackio_", "ray_")
_SCHEDULES = (
    "resume_from",
    "load_best_model",
    "early_stopping",
    "eval_on_start",
    "do_predict",
    "logging_dir",
    "profiler",
)


class LlamaFactory:
    package = "llamafactory"

    def output_dir(self, config: Mapping[str, Any]) -> str | None:
        return Keys(config).text("output_dir")

    def without_packing(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {**config, "packing": False, "neat_packing": False}

    def tokenise(self, config: Mapping[str, Any], limit: int, folder: Path) -> Tokenised:
        from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
        from llamafactory.hparams import DataArguments, ModelArguments
        from llamafactory.model import load_tokenizer
        from transformers import HfArgumentParser, Seq2SeqTrainingArguments

        keys = Keys(config)
        given = {**_reading_only(config), "cutoff_len": limit}
        # The training arguments are left out, since they may ask for a GPU.
        parser = HfArgumentParser((ModelArguments, DataArguments))
        model_args, data_args = parser.parse_dict(given, allow_extra_keys=True)
        seed = int(keys.text("seed") or 42)
        training_args = Seq2SeqTrainingArguments(str(folder), seed=seed, use_cpu=True, report_to="none")
        loaded = load_tokenizer(model_args)
        template = get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
        stage = (keys.text("stage") or "sft").lower().replace("dpo", "rm")
        data = get_dataset(template, model_args, data_args, training_args, stage, **loaded)["train_dataset"]
        in_order = data_args.streaming or keys.flag("disable_shuffling")
        lengths = row_lengths(data, None, MOST_STREAMED)[0]
        shuffle = None if in_order else int(keys.text("data_seed") or seed)
        return Tokenised(lengths, seed=shuffle, ids=row_ids(data, len(lengths)))

    def trial_config(self, config: Mapping[str, Any], steps: int, folder: Path) -> dict[str, Any]:
        return {
            **without_keys(_reading_only(config), *_SERVICES, *_SCHEDULES),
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


def _reading_only(config: Mapping[str, Any]) -> dict[str, Any]:
    saved = holds_data(Keys(config).text("tokenized_path"))
    return {key: value for key, value in config.items() if key != "tokenized_path" or saved}
