"""Real tokens per second in the host of this environment: stock, smartpad, length grouping and packing."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import data, models
from harness.hosts import HOST, Job

from .datasets import load
from .meter import Meter, peak_memory, tokens_per_second
from .report import output_to, print_table

# Its layers hold 3.3M weights and its output layer 0.5M.
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "initializer_range": 0.02}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4}
VOCABULARY = 2048
SAMPLES_PER_STEP = 32
FLATTENING_ALONE = {"tokens_per_pass": None, "skip_unlabelled": False}
LOG = Path("outputs") / f"bench-{HOST}.log"


def variants(job: Job) -> dict[str, Job]:
    stock = replace(job, stock=True)
    grouping = {"llamafactory": {"train_sampling_strategy": "group_by_length"}, "axolotl": {"group_by_length": True}}
    packing = {"llamafactory": {"neat_packing": True}, "axolotl": {"sample_packing": True}}
    return {
        "stock": stock,
        "smartpad": job,
        "flattening alone": replace(job, keys={**job.keys, "smartpad": FLATTENING_ALONE}),
        "length grouping": replace(stock, **grouping),
        # A pack holds about four samples, so this keeps the tokens of a micro-batch near the others'.
        "packing": replace(stock, micro_batch=job.micro_batch // 4, **packing),
    }


def measure(job: Job, stride: int) -> Meter:
    meter = Meter(stride)
    with output_to(LOG):
        job.run(meter.follow)
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stride", type=int, default=4, help="train every n-th step of the epoch")
    args = parser.parse_args()
    rows = load(args.data, "alpaca")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with output_to(LOG):
            model = models.save_model(folder / "model", rows, VOCABULARY, **SHAPE)
        base = Job(model, data.write(folder / "alpaca.json", rows), folder, max_length=1024, optimizer="adamw_torch")
        base = replace(base, steps=len(rows) // SAMPLES_PER_STEP // args.stride, learning_rate=1e-4)
        base = replace(base, keys={"overwrite_output_dir": True})
        for size in (4, 8):
            jobs = variants(replace(base, micro_batch=size, accumulation=SAMPLES_PER_STEP // size))
            rounds = [{name: measure(job, args.stride) for name, job in jobs.items()} for _ in range(args.rounds)]
            speeds = {name: tokens_per_second([meters[name] for meters in rounds]) for name in jobs}
            memory = {}
            for name in ("stock", "smartpad"):
                with output_to(LOG), peak_memory() as peak:
                    measure(jobs[name], args.stride)
                memory[name] = peak[0]

            stock = rounds[0]["stock"]
            print(f"{HOST}, micro-batch {size}. The limit is {stock.positions / stock.real_tokens:.2f}×.")
            print_table(
                ["Run", "Passes", "Padding", "Real tokens/s", "Speed", "Peak memory"],
                [
                    [
                        name,
                        f"{rounds[0][name].passes_per_step:.1f}",
                        f"{rounds[0][name].padding:.1%}",
                        f"{speed:.0f}",
                        f"{speed / speeds['stock']:.2f}×",
                        f"{memory[name] / memory['stock']:.2f}×" if name in memory else "",
                    ]
                    for name, speed in speeds.items()
                ],
            )


if __name__ == "__main__":
    main()
