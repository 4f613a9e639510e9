"""Conversations about small images, in either host's format."""

import shutil
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

from .data import preferences, write
from .hosts import HOST


def with_processor(model: Path, folder: Path) -> Path:
    """A copy of a text model beside which LLaMA-Factory finds a processor."""
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(model)
    Qwen2VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor()).save_pretrained(folder)
    return folder


def save_conversations(
    folder: Path,
    images: Sequence[int] = (1,) * 12,
    videos: Container[int] = (),
    side: int = 56,
    texts: Sequence[dict[str, str]] = (),
) -> Path:
    """Each row has as many images as `images` says, of noise in three sizes. The rows in `videos` have a video too.

    `texts` are in the Alpaca format. Without them, and in LLaMA-Factory's format, the file serves for pairs too.
    """
    rows, rng = [], np.random.default_rng(0)

    def save(count: int, width: int | None = None) -> list[str]:
        paths = [folder / f"{rng.integers(1 << 60)}.png" for _ in range(count)]
        for path in paths:
            noise = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(noise).resize((width or side + side // 2 * int(rng.integers(3)), side)).save(path)
        return list(map(str, paths))

    for index, (row, count) in enumerate(zip(texts or preferences(len(images), scale=12), images, strict=True)):
        rows.append(_conversation(row, save(count), [save(4, side)] if index in videos else []))
    return write(folder / "images.json", rows)


def _conversation(row: dict[str, str], images: list[str], videos: list[list[str]]) -> dict:
    if HOST == "llamafactory":
        question = "<image>" * len(images) + "<video>" * len(videos) + row["instruction"]
        return {**row, "instruction": question, "images": images, "videos": videos}
    asked = [*({"type": "image", "path": image} for image in images), {"type": "text", "text": row["instruction"]}]
    answered = [{"type": "text", "text": row["output"]}]
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]}
