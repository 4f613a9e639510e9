"""The padding that reaches the model over one epoch in the host of this environment, for each multiple."""

import argparse
import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from harness.hosts import HOST, Job
from harness.models import build_model

from .datasets import SETS, write_chats
from .report import output_to, print_table

LOG = Path("outputs") / f"bench-{HOST}.log"
MULTIPLES = (8, 16, 32)


def padding(job: Job) -> float:
    """Lays out every step of the epoch as training would, without the passes through the model."""
    counts = [0, 0]

    def count(trainer: Any) -> None:
        batches = iter(trainer.get_train_dataloader())
        while step := trainer.get_batch_samples(batches, job.accumulation, trainer.args.device)[0]:
            for batch in step:
                counts[0] += int(batch["attention_mask"].sum())
                counts[1] += batch["input_ids"].numel()
        raise StopIteration

    with output_to(LOG), contextlib.suppress(StopIteration):
        job.run(count)
    return 1 - counts[0] / counts[1]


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
            build_model(vocab_size=len(tokenizer)).save_pretrained(folder / "model")
        for data_set in SETS:
            path = write_chats(args.data, data_set, folder)
            job = Job(folder / "model", path, folder, chat=True, accumulation=8, max_length=2048)
            jobs = [replace(job, stock=True), *(replace(job, keys={"pad_to_multiple_of": m}) for m in MULTIPLES)]
            rows.append([data_set, *(f"{padding(each):.1%}" for each in jobs)])
    print(f"{HOST}, micro-batch 4, accumulation 8")
    print_table(["Set", "Stock", *(f"Multiple {multiple}" for multiple in MULTIPLES)], rows)


if __name__ == "__main__":
    main()
