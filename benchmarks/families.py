"""Qwen3.5 and Gemma 3 on alpaca, and Qwen3-VL with images, as models whose layers take the time, in the real host."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from harness.families import TEMPLATES, on_reference_kernels, save_family
from harness.hosts import HOST, Job
from harness.models import build_tokenizer
from harness.vision import save_conversations

from .datasets import conversations, write_chats
from .meter import tokens_per_second
from .report import output_to, print_table
from .speed import LOG, SHAPE, VOCABULARY, measure

CASES = [("qwen3_5", SHAPE, False), ("gemma3", {**SHAPE, "sliding_window": 1024}, False), ("qwen3_vl", SHAPE, True)]
"""The family, the shape of its language model, and whether the samples get images."""
IMAGES = [1, 0, 1, 2, 1, 1, 0, 1]


def with_images(job: Job, data: Path) -> Job:
    """Alpaca's texts, each with up to two images of 49 to 98 tokens."""
    chats = conversations(data, "alpaca")[: 16 * job.steps]
    texts = [{"instruction": chat[0][1], "input": "", "output": chat[-1][1]} for chat in chats]
    rows = save_conversations(job.folder, IMAGES * (len(texts) // len(IMAGES)), side=224, texts=texts)
    return replace(job, data=rows, stage="vision", chat=False, media=True, axolotl={})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--timed", type=int, default=4, help="steps of 8 × 2 that are timed")
    args = parser.parse_args()
    texts, table = [text for chat in conversations(args.data, "alpaca") for _, text in chat], []
    for family, shape, images in CASES:
        with tempfile.TemporaryDirectory() as name, output_to(LOG), on_reference_kernels():
            folder = Path(name)
            model = save_family(folder / "model", family, build_tokenizer(texts, VOCABULARY), **shape)
            job = Job(model, write_chats(args.data, "alpaca", folder), folder, "sft", 8, 2, args.timed + 1, 1024, True)
            job = replace(job, learning_rate=1e-4, keys={"overwrite_output_dir": True})
            job = replace(job, llamafactory={"template": TEMPLATES[family]}, axolotl={"chat_template": "chatml"})
            job = with_images(job, args.data) if images else job
            runs = [[measure(replace(job, stock=stock), 1) for stock in (True, False)] for _ in range(args.rounds)]
        stock, ours = (tokens_per_second(list(meters)) for meters in zip(*runs, strict=True))
        paddings, limit = (
            [f"{meter.padding:.1%}" for meter in runs[0]],
            runs[0][0].positions / runs[0][1].computed_tokens,
        )
        table.append([family + ", with images" * images, *paddings, f"{ours / stock:.2f}×", f"{limit:.2f}×"])
    print(f"{HOST}, micro-batch 8")
    print_table(["Model", "Stock padding", "smartpad's", "Speed", "Limit"], table)


if __name__ == "__main__":
    main()
