"""Builds small, randomly initialised models with a small vocabulary, so that no download is needed."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    # Large weights make attention matter, so that a leak between samples shows in the loss.
    "initializer_range": 0.1,
}


def build_tokenizer(texts: Iterable[str], vocab_size: int = 384) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<|pad|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=_CHATML,
        model_input_names=["input_ids", "attention_mask"],
    )


def build_model(model_type: str = "llama", vocab_size: int = 384, attention: str | None = None, **shape: Any) -> Any:
    config = AutoConfig.for_model(
        model_type, vocab_size=vocab_size, pad_token_id=0, bos_token_id=1, eos_token_id=2, **{**TINY, **shape}
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def as_class(cls: type) -> Any:
    """The tiny Llama, as an instance of a subclass."""
    model = build_model()
    model.__class__ = cls
    return model


def changing(module: Any, change: Callable[[Any], Any]) -> None:
    """Have an inner module's own `forward` change its result, which no rule can see."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))


def save_model(folder: Path, rows: list[dict[str, str]], vocab_size: int = 384, **shape: Any) -> Path:
    """Save a model, and a tokenizer trained on `rows`."""
    build_tokenizer((text for row in rows for text in row.values()), vocab_size).save_pretrained(folder)
    build_model(vocab_size=vocab_size, **shape).save_pretrained(folder)
    return folder


def no_dropout(trainer: Any) -> None:
    """LLaMA-Factory's value head has dropout, under which layouts agree only in distribution."""
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
