"""Trains a small model twice in a real host, stock and with smartpad, on the sample data."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import data, models
from harness.hosts import HOST, Job

from .meter import Meter, tokens_per_second
from .report import output_to, print_table
from .speed import SHAPE

LOG = Path("outputs") / "demo.log"


def main() -> None:
    print(f"Training twice in {HOST}, on the CPU. The host's own output goes to {LOG}.\n", flush=True)
    LOG.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as name, output_to(LOG):
        folder = Path(name)
        rows = json.loads(data.SAMPLE.read_text())
        model = models.save_model(folder / "model", rows, **SHAPE)
        job = Job(model, data.write(folder / "sample.json", rows), folder, steps=10, accumulation=4)
        job = replace(job, optimizer="adamw_torch", learning_rate=1e-3)
        meters = Meter(), Meter()
        stock, ours = (
            replace(job, folder=folder / str(stock), stock=stock).run(meter.follow)
            for stock, meter in zip((True, False), meters, strict=True)
        )
    for line in LOG.read_text().splitlines():
        if "smartpad: " in line:
            print(line[line.index("smartpad: ") :])
    print()

    speeds = [tokens_per_second([meter]) for meter in meters]
    losses = enumerate(zip(stock.logged("loss"), ours.logged("loss"), strict=True), start=1)
    print_table(
        ["", "stock", "smartpad"],
        [
            *([f"loss at step {step}", *(f"{loss:.5f}" for loss in pair)] for step, pair in losses),
            ["padding", *(f"{meter.padding:.1%}" for meter in meters)],
            ["real tokens per second", *(f"{speed:.0f}" for speed in speeds)],
            ["speed", *(f"{speed / speeds[0]:.2f}×" for speed in speeds)],
        ],
    )


if __name__ == "__main__":
    main()
