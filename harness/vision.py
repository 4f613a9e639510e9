"""Conversations about small images, in either host's format."""

import shutil
from collections.abc import Container
from pathlib import Path

from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

from .data import instructions, write
from .hosts import HOST


def with_processor(model: Path, folder: Path) -> Path:
    """A copy of a text model beside which LLaMA-Factory finds a processor."""
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(model)
    Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder)
    return folder


def save_conversations(folder: Path, count: int = 12, with_image: Container[int] | None = None) -> Path:
    """Only the rows in `with_image` have one, if that is given."""
    rows = []
    for index, row in enumerate(instructions(count)):
        image = folder / f"{index}.png"
        Image.new("RGB", (56 + 28 * (index % 3), 56), (20 * index, 90, 200)).save(image)
        rows.append(_conversation(row["instruction"], row["output"], [str(image)] * (index in (with_image or [index]))))
    return write(folder / "images.json", rows)


def _conversation(question: str, answer: str, images: list[str]) -> dict:
    if HOST == "llamafactory":
        return {"instruction": "<image>" * len(images) + question, "input": "", "output": answer, "images": images}
    asked = [*({"type": "image", "path": image} for image in images), {"type": "text", "text": question}]
    answered = [{"type": "text", "text": answer}]
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]}
