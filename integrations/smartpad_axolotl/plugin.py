"""The plugin that Axolotl loads."""

import logging
from collections.abc import Callable
from typing import Any

from axolotl.integrations.base import BasePlugin

from smartpad_plugin.config.settings import MULTIPLE_KEY, is_configured, read_settings
from smartpad_plugin.config.values import whole_number
from smartpad_plugin.patching import around
from smartpad_plugin.run import RankZeroLog, Run, stand_aside
from smartpad_plugin.trainer.attach import attach_run, attachment_of

from . import packing
from .args import CARRIED_MULTIPLE, CARRIED_PADDING
from .keys import HOST, host_packing_off, pads_only_by_default
from .patches import give_tiled_mlps_one_row, show_host_collator_to_sampler
from .tokens import declare_pad_token

_SUPPORTED = "Axolotl 0.21"

# Axolotl shows INFO lines only from loggers under its own name.
_LOGGER = logging.getLogger("axolotl.smartpad")


class SmartPadPlugin(BasePlugin):
    """The host keeps one instance for every config of the process, so a run's state lives in its config."""

    def __init__(self) -> None:
        super().__init__()
        self._log = RankZeroLog(_LOGGER)
        self._pad_token_reason: str | None = None

    def get_input_args(self) -> str:
        return "smartpad_axolotl.args.SmartPadArgs"

    def register(self, cfg: Any) -> None:
        """See the raw config before the host validates it, and take `pad_to_multiple_of` out of its way."""
        self._log = RankZeroLog(_LOGGER)
        run = self._start(cfg)
        if run.settings.enabled and hasattr(BasePlugin, "post_trainer_create"):
            cfg.pop(MULTIPLE_KEY, None)
            cfg[CARRIED_MULTIPLE] = run.settings.pad_to_multiple_of
            self._pad_token_reason = declare_pad_token(cfg, run.settings.pad_token)
            if pads_only_by_default(cfg):
                cfg[CARRIED_PADDING], cfg["pad_to_sequence_len"] = True, False
            if run.settings.packing:
                cfg.update(host_packing_off(cfg))
            return
        if run.settings.enabled:
            stand_aside(run.log, "the `post_trainer_create` hook", _SUPPORTED, is_configured(cfg))
        cfg.pop(CARRIED_MULTIPLE, None)
        # An integer is the host's own setting too, so it stays.
        if whole_number(cfg.get(MULTIPLE_KEY)) is None:
            cfg.pop(MULTIPLE_KEY, None)

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        """Only one plugin may answer this, so smartpad does only when it has to split samples."""
        settings = read_settings(cfg)
        return packing.load_uncut(cfg, settings) if cfg.get(CARRIED_MULTIPLE) and settings.splits_samples else None

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if not cfg.get(CARRIED_MULTIPLE) or attachment_of(trainer):
            return
        run = self._start(cfg)
        run.pad_token_reason = self._pad_token_reason
        if run.settings.packing and run.facts.stage == "pt":
            packing.end_documents(trainer)
        elif run.settings.packing and cfg.streaming and not run.settings.splits_samples:
            packing.limit_stream(cfg, trainer)
        fixes_tiles = run.facts.tiles() > 1 and give_tiled_mlps_one_row(trainer.model)
        attach_run(trainer, run)
        if fixes_tiles:
            run.log.fixed(
                "`tiled_mlp` gives a batch of several rows wrong gradients in this Axolotl. smartpad has fixed that: "
                "each tiled MLP gets the rows as one."
            )
        show_host_collator_to_sampler(trainer, run.facts.stock_multiple)
        if (attachment := attachment_of(trainer)) and attachment.count_packs and (packs := attachment.count_packs()):
            packing.follow_packs(cfg, trainer, packs)

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[Any]:
        """`axolotl evaluate` skips `post_trainer_create`, but builds its trainer through this hook."""

        def attach_first(evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.post_trainer_create(cfg, trainer)
            return evaluate(*args, **kwargs)

        if cfg.get(CARRIED_MULTIPLE):
            around(trainer, "evaluate", attach_first)
        return []

    def _start(self, cfg: Any) -> Run:
        config = dict(cfg)
        if MULTIPLE_KEY not in config and config.get(CARRIED_MULTIPLE):
            config[MULTIPLE_KEY] = config[CARRIED_MULTIPLE]
        if config.get(CARRIED_PADDING):
            del config["pad_to_sequence_len"]
        return Run.start(config, HOST, self._log)
