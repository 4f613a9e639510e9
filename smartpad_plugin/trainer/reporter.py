"""Adds padding and speed to the host's logs during training, and hands out the report at its end."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..patching import Method
from ..planning.explain import explain_strategy
from ..planning.strategy import Feature
from ..plugins import each_plugin
from ..report.advice import padding_advice, savings
from ..report.counts import Counts
from ..report.file import SCHEMA_VERSION
from ..report.versions import versions
from .attachment import Attachment
from .memory.following import usage_of_host

# The totals are saved in trainer_state.json as plain data, so a checkpoint still loads without smartpad.
_STATE_KEY = "smartpad"
_STEPS_BEFORE_WARNING = 3


class Reporter(TrainerCallback):
    """It waits for the device only on steps that log or save, where the trainer waits anyway."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._counter = attachment.counter
        self._total = self._resumed = self._unlogged = self._counted = Counts()
        self._seconds = self._logged_seconds = self._step_start = 0.0
        self._first_step = 0
        self._warned = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        saved = _saved_callbacks(state).get(_STATE_KEY, {}) if state.global_step else {}
        self._total = self._resumed = Counts(**saved.get("counts", {}))
        self._unlogged = Counts()
        self._seconds = self._logged_seconds = saved.get("seconds", 0.0)
        self._first_step = saved.get("first_step", state.global_step)
        self._attachment.memory.start(saved.get("budget", {}).get("floor", 0))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_log:
            self._collect(state)
        self._seconds += self._clock() - self._step_start

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_log:
            self._collect(state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._collect(state, last=True)
        run = self._attachment.run
        own, counts = self._attachment, self._total - self._resumed
        if counts.stock_passes and not run.settings.packing:  # Its steps are not the stock host's.
            lacks_limit = own.strategy.uses("keep") and not own.memory.acts
            run.log.info(savings(counts, own.facts, usage_of_host(own.memory).recomputed, lacks_limit))
        if not args.should_save:
            return
        for name, hook in each_plugin(run.manager, "smartpad_report"):
            try:
                hook(report=self._report(args, state), output_dir=Path(str(args.output_dir)))
            except Exception as error:  # The weights are yet to be saved.
                run.log.warning(f"the report did not reach {name}: {error}. The training itself is not affected.")

    def _collect(self, state: TrainerState, last: bool = False) -> None:
        before, self._counted = self._counted, self._counter.total()
        counts = self._counted - before
        self._total += counts
        self._unlogged += counts
        enough = last or state.global_step - self._first_step >= _STEPS_BEFORE_WARNING
        if enough and not self._warned and self._total.padding_share > 0.5:
            self._warned = True
            own = self._attachment
            advice = padding_advice(own.plan, own.strategy.layout, own.facts, own.run.settings)
            own.run.log.warning(f"{self._total.padding_share:.0%} of the positions so far are padding. {advice}")

    def _clock(self) -> float:
        return time.perf_counter() - self._attachment.run.probe_seconds

    def start_clock(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._step_start = self._clock()
        return original(*args, **kwargs)

    def add_to_log(self, original: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """`on_log` would come too late for the callbacks before this one."""
        seconds = self._seconds - self._logged_seconds
        if "loss" in logs and self._unlogged.real_tokens and seconds > 0:
            logs["padding_share"] = round(self._unlogged.padding_share, 4)
            logs["real_tokens_per_second"] = round(self._unlogged.real_tokens / seconds, 1)
            if self._total.shared_tokens:
                logs["shared_token_share"] = round(self._unlogged.shared_tokens / self._unlogged.real_tokens, 4)
            self._unlogged, self._logged_seconds = Counts(), self._seconds
        return original(logs, *args, **kwargs)

    def add_to_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        state = self._attachment.trainer.state
        self._collect(state)
        _saved_callbacks(state)[_STATE_KEY] = {
            "schema_version": SCHEMA_VERSION,
            "counts": asdict(self._total),
            "seconds": self._seconds,
            "first_step": self._first_step,
            "budget": {"floor": self._attachment.memory.largest_drawn},
        }
        return original(*args, **kwargs)

    def _declined(self) -> dict[Feature, str]:
        return {name: why for name, why in self._attachment.strategy.declined().items() if why}

    def _report(self, args: TrainingArguments, state: TrainerState) -> dict[str, Any]:
        attachment = self._attachment
        return {
            "schema_version": SCHEMA_VERSION,
            "host": attachment.facts.host,
            "stage": attachment.facts.stage,
            "pad_to_multiple_of": attachment.plan.pad_to_multiple_of,
            "batching": attachment.run.settings.other_samples or attachment.strategy.layout,
            "level": attachment.strategy.level,
            "declined": self._declined(),
            "features": explain_strategy(attachment.strategy),
            **asdict(self._total),
            "padding_share": self._total.padding_share,
            "recomputed_share": self._total.recomputed_share,
            "seconds": self._seconds,
            "real_tokens_per_second": self._total.real_tokens / self._seconds if self._seconds else 0.0,
            "first_step": self._first_step,
            "last_step": state.global_step,
            "world_size": args.world_size,
            "plan": attachment.plan.to_dict(),
            "versions": versions(),
        }


def _saved_callbacks(state: TrainerState) -> dict[str, Any]:
    """transformers declares a list, and makes a dict of it."""
    return cast(dict[str, Any], state.stateful_callbacks)
