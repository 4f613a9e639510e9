"""The pad token and EOS's label in Axolotl."""

from collections.abc import MutableMapping
from typing import Any

from smartpad_plugin.config.hub import Hub
from smartpad_plugin.data.collation.fields import IGNORE_INDEX, text_tokenizer
from smartpad_plugin.data.tokens import set_pad_token
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.patching import patch_attr


def declare_pad_token(cfg: Any, wanted: str) -> str | None:
    """The host loads its tokenizer several times, so the choice goes into its config. Returns the explanation."""
    special = dict(cfg.get("special_tokens") or {})
    declared = special.get("pad_token")
    tokenizer = None if declared and wanted == "auto" else _load_tokenizer(cfg)
    if tokenizer is None:
        return None
    # The host adds these to the vocabulary and to the model by itself.
    tokenizer.add_tokens([*(cfg.get("tokens") or ()), *(token for token in special.values() if isinstance(token, str))])
    for name in ("eos_token", "unk_token"):
        if special.get(name):
            setattr(tokenizer, name, special[name])
    own = tokenizer.pad_token
    reason = set_pad_token(tokenizer, wanted, embeddings=None)
    if declared and declared != tokenizer.pad_token:
        raise ConfigError(
            f"`smartpad.pad_token` gives {tokenizer.pad_token!r}, but `special_tokens.pad_token` is {declared!r}. "
            "Remove one of the two."
        )
    if tokenizer.pad_token != own:
        cfg["special_tokens"] = {**special, "pad_token": str(tokenizer.pad_token)}
    return reason


def _load_tokenizer(cfg: Any) -> Any:
    from transformers import AutoTokenizer

    if cfg.get("tokenizer_use_mistral_common"):
        return None
    source = cfg.get("tokenizer_config") or cfg.get("base_model_config") or cfg.get("base_model")
    hub = Hub(cfg.get("revision_of_model"))
    try:
        return AutoTokenizer.from_pretrained(
            source,
            revision=hub.revision,
            local_files_only=not hub.can_download(source, "tokenizer_config.json"),
            trust_remote_code=cfg.get("trust_remote_code") is True,
        )
    except Exception:  # The host has loaders of its own, and reports what none of them can load.
        return None


def relabel_conversations(collator: Any, batch: MutableMapping[str, Any]) -> None:
    """The multimodal strategies mask every token that has the pad id, so they run again without one."""
    strategy = collator.processing_strategy
    with patch_attr(text_tokenizer(strategy.processor), pad_token=None):
        labels = strategy.process_labels(batch["input_ids"])
    batch["labels"] = labels.masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
