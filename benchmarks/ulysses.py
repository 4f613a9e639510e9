"""A rank's peak activation memory under smartpad's Ulysses in LLaMA-Factory, on four gloo ranks and long samples."""

import argparse
import tempfile
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from harness import data
from harness.hosts import Job
from harness.memory import Peak
from harness.models import save_model
from harness.ranks import run_on_ranks
from smartpad_plugin.patching import around

from .report import print_table

SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 8}
RANKS = 4


@dataclass
class Measured:
    """`run` returns the most bytes that a step's passes took beyond what was held before. Gradients are among them."""

    job: Job

    def run(self) -> int:
        peaks = []

        def measure(original: Any, *args: Any, **kwargs: Any) -> Any:
            with Peak() as peak:
                loss = original(*args, **kwargs)
            peaks.append(peak.most)
            return loss

        self.job.run(lambda trainer: around(trainer, "training_step", measure))
        return max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096, help="of every sample, in tokens")
    args = parser.parse_args()
    measured = import_module("benchmarks.ulysses").Measured  # The ranks cannot find a class of `__main__`.
    with tempfile.TemporaryDirectory() as name:
        folder, short = Path(name), data.instructions(args.length // 2)
        answers = (" ".join(each["output"] for each in short[start::RANKS]) for start in range(RANKS))
        rows = data.write(folder / "long.json", [{**short[0], "output": answer} for answer in answers])
        job = Job(save_model(folder / "model", short[:64], **SHAPE), rows, folder, "sft", 1, 1, 1, args.length)
        jobs = {}
        for checkpointing in (False, True):
            for degree in (0, 1, 2, 4):
                keys = {"ddp_backend": "gloo", **({"sequence_parallel_size": degree} if degree > 1 else {})}
                own = {"stock": not degree, "checkpointing": checkpointing, "folder": folder / str(len(jobs))}
                jobs[checkpointing, degree] = measured(replace(job, lora=True, keys=keys, **own))
        peaks = {key: max(each) for key, each in run_on_ranks(jobs, folder, ranks=RANKS).items()}
    table = [
        [
            str(on),
            f"{peaks[on, 0] / 2**20:.0f} MiB",
            *(f"{peaks[on, degree] / peaks[on, 0]:.2f}" for degree in (1, 2, 4)),
        ]
        for on in (False, True)
    ]
    print_table(["Checkpointing", "Stock", "smartpad, unsharded", "Degree 2", "Degree 4"], table)


if __name__ == "__main__":
    main()
