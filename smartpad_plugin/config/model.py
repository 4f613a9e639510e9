"""Reads a model's shape from its config, without its weights and without running its code."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .hub import Hub
from .values import whole_number

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_POSITIONS = ("n_positions", "max_position_embeddings", "max_seq_len")
# Where composite models keep their language model. Vision and audio towers have head counts too.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_TOWERS = ("vision_config", "audio_config", "thinker_config")
# What the published configs of these types leave to their class.
_DEFAULTS: dict[str, dict[str, Any]] = {
    kind: {"tie_word_embeddings": True} for kind in ("gemma", "gemma2", "gemma3_text")
}
_DEFAULTS["gemma3_text"] |= {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
# These look positions up in a table of fixed size. Rotary models have no such limit.
_POSITION_TABLES = frozenset(
    {"bart", "bert", "biogpt", "codegen", "ctrl", "distilbert", "electra", "gpt2", "gpt_bigcode", "gpt_neo", "gptj"}
    | {"mpt", "openai-gpt", "opt"}
)


@dataclass(frozen=True)
class ModelShape:
    """What padding needs to know of a model. `source` says where the head count was found, or why it was not."""

    heads: int | None = None
    kv_heads: int | None = None
    learned_positions: int | None = None
    source: str = "no model is named"
    vocabulary: int | None = None
    with_towers: str | None = None
    """The model's type, if it has a tower for images or audio."""
    text: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The language model's part of the config."""
    has_code: bool = field(default=False, compare=False)
    """Whether its repository has a model class of its own."""
    quantisation: str | None = field(default=None, compare=False)
    """The method by which its weights are stored, if any."""
    bits: int | None = field(default=None, compare=False)
    """Of such a weight, for the methods that smartpad can count."""
    is_tied: bool = field(default=False, compare=False)
    """Whether the output layer has the embedding's weight."""


def shape_from_config(config: Mapping[str, Any], origin: str) -> ModelShape:
    for prefix, section in _sections(config):
        key, heads = _first_count(section, _HEADS)
        if heads:
            has_table = str(section.get("model_type")) in _POSITION_TABLES
            stored = given if isinstance(given := config.get("quantization_config"), Mapping) else None
            return ModelShape(
                heads=heads,
                kv_heads=_first_count(section, _KV_HEADS)[1] or heads,
                learned_positions=_first_count(section, _POSITIONS)[1] if has_table else None,
                source=f"{prefix}{key} in {origin}",
                vocabulary=whole_number(section.get("vocab_size")),
                with_towers=str(config.get("model_type")) if any(map(config.get, _TOWERS)) else None,
                text=section,
                has_code="AutoModel" in str(config.get("auto_map")),
                quantisation=None if stored is None else str(stored.get("quant_method", "bitsandbytes")),
                bits=None if stored is None else _stored_bits(stored),
                is_tied=bool(section.get("tie_word_embeddings", config.get("tie_word_embeddings"))),
            )
    return ModelShape(source=f"{origin} names no head count")


def read_shape(model: str | None, hub: Hub) -> ModelShape:
    """Read the shape of a local folder or a Hub model. A failure gives an unknown shape with the cause."""
    if not model:
        return ModelShape()
    try:
        config = json.loads(hub.file(model, "config.json").read_bytes())
    except Exception as error:  # The Hub client raises many types; none may stop a run.
        return ModelShape(source=f"the config of {model} could not be read: {_cause(error)}")
    if not isinstance(config, dict):
        return ModelShape(source=f"the config of {model} is not a JSON object")
    return shape_from_config(config, f"the config of {model}")


def _stored_bits(quantisation: Mapping[str, Any]) -> int | None:
    if quantisation.get("quant_method") in ("gptq", "awq"):
        return whole_number(quantisation.get("bits"))
    return next((bits for bits in (4, 8) if quantisation.get(f"load_in_{bits}bit")), None)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON on line {error.lineno}"
    if type(error).__module__.startswith("huggingface_hub"):
        return f"it is neither a local folder nor to be had from the Hub ({type(error).__name__})"
    return getattr(error, "strerror", None) or type(error).__name__


def _sections(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name in _TEXT_SECTIONS:
        if isinstance(config.get(name), Mapping):
            yield from _sections(config[name], f"{prefix}{name}.")
    yield prefix, {**_DEFAULTS.get(str(config.get("model_type")), {}), **config}


def _first_count(section: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[str, int | None]:
    numbers = ((key, whole_number(section.get(key)) or 0) for key in keys)
    return next(((key, number) for key, number in numbers if number > 0), ("", None))
