"""Runs `smartpad compare` in a real host, on a small model and the sample data."""

import json
from dataclasses import replace
from pathlib import Path

from harness import data, models
from harness.hosts import Job
from smartpad_plugin.cli.main import main

from .speed import SHAPE

FOLDER = Path("outputs", "demo")

if __name__ == "__main__":
    rows = json.loads(data.SAMPLE.read_text())
    model = models.save_model(FOLDER / "model", rows, **SHAPE)
    job = Job(model, data.write(FOLDER / "sample.json", rows), FOLDER, accumulation=4)
    config = replace(job, optimizer="adamw_torch", learning_rate=1e-3).write_config()
    main(["compare", str(config), "--steps", "10", "--out", str(FOLDER), "--plot", str(FOLDER / "compare.png")])
