"""A tiny Qwen2-VL with its processor, and conversations about small images, in either host's format."""

import shutil
from pathlib import Path

import torch
from PIL import Image
from transformers import (
    AutoTokenizer,
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)

from .data import instructions, write
from .hosts import HOST
from .models import TINY, build_tokenizer

_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def save_vision_model(folder: Path) -> Path:
    tokenizer = build_tokenizer((text for row in instructions(43) for text in row.values()), 380)
    tokenizer.add_tokens(list(_MARKS.values()), special_tokens=True)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 2, 4]}
    text = {**TINY, "num_attention_heads": 3, "num_key_value_heads": 1, "vocab_size": 384, "rope_parameters": rope}
    config = Qwen2VLConfig(
        text_config={**text, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": TINY["hidden_size"]},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _MARKS.items()},
    )
    torch.manual_seed(0)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder)
    return folder


def with_processor(model: Path, folder: Path) -> Path:
    """A copy of a text model beside which LLaMA-Factory finds a processor."""
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(model)
    Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder)
    return folder


def save_conversations(folder: Path, count: int = 12) -> Path:
    rows = []
    for index, row in enumerate(instructions(count)):
        image = folder / f"{index}.png"
        Image.new("RGB", (56 + 28 * (index % 3), 56), (20 * index, 90, 200)).save(image)
        rows.append(_conversation(row["instruction"], row["output"], str(image)))
    return write(folder / "images.json", rows)


def _conversation(question: str, answer: str, image: str) -> dict:
    if HOST == "llamafactory":
        return {"instruction": f"<image>{question}", "input": "", "output": answer, "images": [image]}
    asked = [{"type": "image", "path": image}, {"type": "text", "text": question}]
    answered = [{"type": "text", "text": answer}]
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]}
