"""What smartpad does at each step of a LLaMA-Factory run: parsing, tokenising, and building the trainer."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any
from weakref import finalize

from smartpad_plugin.config.facts import RunFacts
from smartpad_plugin.config.settings import UNCUT, is_configured
from smartpad_plugin.data.tokens import set_pad_token
from smartpad_plugin.run import RankZeroLog, Run, stand_aside
from smartpad_plugin.trainer.alignment import aligning_layer
from smartpad_plugin.trainer.attach import attach_run
from smartpad_plugin.trainer.attachment import Attachment
from smartpad_plugin.trainer.bridge import connect

from .arguments import FORK_KEYS
from .facts import HOST
from .modules import TRAINERS

SUPPORTED = "LLaMA-Factory 0.9.5"
_DOES_NOT_SHARD = (
    "this LLaMA-Factory does not shard sequences. Batches are aligned for sequence parallelism, but every rank still "
    "computes whole sequences. Use a fork that knows `sequence_parallel_size`, or remove it."
)

# Trainers get `training_args` but no `data_args`, so what parsing saw waits here, under that object's id. An
# attribute would be pickled into checkpoints, which must load without smartpad.
_runs: dict[int, Run] = {}


def new_log() -> RankZeroLog:
    # A child of the host's logger reaches its console and the web UI's log.
    return RankZeroLog(logging.getLogger("llamafactory.smartpad"))


def run_of(training_args: Any) -> Run | None:
    return _runs.get(id(training_args))


def after_parsing(config: dict[str, Any], host_keys: set[str], parsed: Sequence[Any]) -> None:
    training_args = next((each for each in parsed if hasattr(each, "per_device_train_batch_size")), None)
    if training_args is None:
        return

    def on_this_host(facts: RunFacts) -> RunFacts:
        if facts.sharding.shards == 1 or not host_keys.isdisjoint(FORK_KEYS) or config.keys().isdisjoint(FORK_KEYS):
            return facts
        sharding = replace(facts.sharding, engine="none")
        return replace(facts, sharding=sharding, warnings=(*facts.warnings, _DOES_NOT_SHARD))

    run = Run.start(config, HOST, new_log(), on_this_host)
    if not run.settings.enabled:
        return
    if not _can_attach(run.facts.stage):
        seam = f"a trainer that smartpad knows for stage {run.facts.stage}"
        stand_aside(run.log, seam, SUPPORTED, is_configured(config))
        return
    _runs[id(training_args)] = run
    finalize(training_args, _runs.pop, id(training_args), None)
    for data_args in parsed:
        if run.settings.packing and hasattr(data_args, "neat_packing"):
            data_args.packing = data_args.neat_packing = False
            data_args.cutoff_len = run.facts.max_length  # The host has taken 1 off for its own packer.


def before_tokenising(run: Run, tokenizer: Any, data_args: Any, is_eval: bool) -> Any:
    """Returns the `data_args` to tokenise with."""
    reason = set_pad_token(tokenizer, run.settings.pad_token, run.facts.model.vocabulary)
    run.pad_token_reason = run.pad_token_reason or reason
    packed = not is_eval or (run.settings.packs_evaluation and not run.facts.wants_predictions)
    if run.settings.splits_samples and packed:
        data_args = copy.copy(data_args)
        data_args.cutoff_len = UNCUT
    return data_args


def after_building(run: Run, trainer: Any) -> None:
    if run.facts.stage == "ppo":  # It has a loop of its own, which runs the models in these two.
        layers = [aligning_layer(Attachment(trainer, run))]
        connect(trainer, {"get_rewards": layers, "batched_forward_pass": layers})
    else:
        attach_run(trainer, run)


def _can_attach(stage: str) -> bool:
    name = f"llamafactory.train.{stage}.trainer"
    if name not in TRAINERS:
        return False
    try:
        return hasattr(import_module(name), TRAINERS[name])
    except ImportError:
        return False
