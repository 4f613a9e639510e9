"""What smartpad does at each step of a LLaMA-Factory run: parsing, tokenising, and building the trainer."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet, finalize

from smartpad_plugin.config.facts import RunFacts
from smartpad_plugin.config.settings import UNCUT, is_configured
from smartpad_plugin.data.tokens import set_pad_token
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.run import RankZeroLog, Run, stand_aside
from smartpad_plugin.trainer.attach import attach_run
from smartpad_plugin.trainer.attachment import Attachment
from smartpad_plugin.trainer.bridge import connect
from smartpad_plugin.trainer.steps.alignment import aligning

from .arguments import FORK_KEYS
from .keys import HOST, holds_data

SUPPORTED = "LLaMA-Factory 0.9.5"

# Trainers get `training_args` but no `data_args`, so what parsing saw waits here, under that object's id. An
# attribute would be pickled into checkpoints, which must load without smartpad.
_runs: dict[int, Run] = {}
_awaiting_uncut_data: WeakSet[Run] = WeakSet()


def new_log() -> RankZeroLog:
    # A child of the host's logger reaches its console and the web UI's log.
    return RankZeroLog(logging.getLogger("llamafactory.smartpad"))


def run_of(training_args: Any) -> Run | None:
    return _runs.get(id(training_args))


def after_parsing(
    config: dict[str, Any], host_keys: set[str], parsed: Sequence[Any], missing_internal: Callable[[str], str | None]
) -> None:
    """`missing_internal` names what the host lacks for a stage, if anything."""
    training_args = next((arguments for arguments in parsed if hasattr(arguments, "per_device_train_batch_size")), None)
    if training_args is None:
        return

    def on_this_host(facts: RunFacts) -> RunFacts:
        engine = facts.sharding.engine if host_keys.isdisjoint(FORK_KEYS) else "deepspeed"
        world_size = facts.world_size or getattr(training_args, "world_size", None)
        return replace(facts, sharding=replace(facts.sharding, engine=engine), world_size=world_size)

    run = Run.start(config, HOST, new_log(), on_this_host)
    if not run.settings.enabled:
        return
    if internal := missing_internal(run.facts.stage):
        stand_aside(run.log, internal, SUPPORTED, is_configured(config))
        return
    _runs[id(training_args)] = run
    finalize(training_args, _runs.pop, id(training_args), None)
    if run.settings.packing:
        _take_over_packing(run, next(arguments for arguments in parsed if hasattr(arguments, "cutoff_len")))


def _take_over_packing(run: Run, data_args: Any) -> None:
    data_args.packing = data_args.neat_packing = False
    data_args.cutoff_len = run.facts.max_length  # The host has taken 1 off for its own packer.
    if not run.settings.splits_samples:
        return
    if holds_data(data_args.tokenized_path):
        run.log.warning(
            f"`packing_strategy: {run.settings.packing_strategy}` cannot bring back tokens that were cut when the data "
            "in `tokenized_path` was saved. Unless it was saved under this strategy, give a new `tokenized_path`."
        )
    else:
        _awaiting_uncut_data.add(run)


def before_tokenising(run: Run, tokenizer: Any, data_args: Any, is_eval: bool) -> Any:
    """Returns the `data_args` to tokenise with."""
    reason = set_pad_token(tokenizer, run.settings.pad_token, run.facts.model.vocabulary)
    run.pad_token_reason = run.pad_token_reason or reason
    packed = not is_eval or (run.settings.packs_evaluation and not run.facts.wants_predictions)
    if run.settings.splits_samples and packed:
        data_args = copy.copy(data_args)
        data_args.cutoff_len = UNCUT
        _awaiting_uncut_data.discard(run)
    return data_args


def after_building(run: Run, trainer: Any) -> None:
    if run in _awaiting_uncut_data and trainer.train_dataset is not None:
        raise ConfigError(
            f"`packing_strategy: {run.settings.packing_strategy}` would lose tokens: this host has tokenised the data "
            f"without smartpad, and cut it at `cutoff_len`. Use `bfd`, or {SUPPORTED}."
        )
    if run.facts.stage == "ppo":  # It has a loop of its own, which runs the models in these two.
        layers = [partial(_aligned, Attachment(trainer, run))]
        connect(trainer, {"get_rewards": layers, "batched_forward_pass": layers})
    else:
        attach_run(trainer, run)


def _aligned(attachment: Attachment, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with aligning(attachment):
        return original(*args, **kwargs)
