"""The passes and the padding that reach the model over one epoch in the host of this environment."""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from harness.hosts import HOST, ONE_EPOCH, Job
from harness.models import build_model

from .datasets import SETS, write_chats
from .report import output_to, print_table
from .runs import without_passes

LOG = Path("outputs") / f"bench-{HOST}.log"
SETTINGS = {"stock": None, "defaults": {}, "4096": {"tokens_per_pass": 4096}, "null": {"tokens_per_pass": None}}


def epoch(job: Job) -> list[str]:
    """Lays out every step of the epoch as training would, without the passes through the model."""
    masks = []

    def count(trainer: Any, model: Any, inputs: dict[str, Any], *rest: Any) -> torch.Tensor:
        masks.append(inputs["attention_mask"])
        return torch.zeros(())

    with output_to(LOG), without_passes(count):
        steps = job.run().trainer.state.global_step
    sizes = [mask.numel() for mask in masks]
    padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(sizes)
    return [f"{padding:.1%}", f"{len(masks) / steps:.2f}", f"{max(sizes):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with output_to(LOG):
            tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
            tokenizer.save_pretrained(folder / "model")
            build_model(vocab_size=len(tokenizer), num_attention_heads=32, hidden_size=64).save_pretrained(
                folder / "model"
            )
        for data_set, size in product(SETS, (1, 4)):
            path = write_chats(args.data, data_set, folder)
            job = Job(folder / "model", path, folder, "sft", size, 8, max_length=2048, chat=True, **ONE_EPOCH)
            for name, settings in SETTINGS.items():
                keys = {"overwrite_output_dir": True, "smartpad": settings}
                rows.append([data_set, f"{size} × 8", name, *epoch(replace(job, stock=settings is None, keys=keys))])
    print(f"{HOST}, a model with 32 heads")
    print_table(["Set", "Step", "tokens_per_pass", "Padding", "Passes per step", "Largest pass"], rows)


if __name__ == "__main__":
    main()
