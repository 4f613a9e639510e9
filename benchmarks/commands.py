"""How quickly `smartpad plan` answers, and how near `--data` comes to a real epoch in this environment's host."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import models
from harness.hosts import HOST, Job
from smartpad_plugin import RunFacts, Settings, make_plan
from smartpad_plugin.estimate.data import Data
from smartpad_plugin.estimate.epoch import Sizing
from smartpad_plugin.estimate.expect import expected_strategy
from smartpad_plugin.estimate.simulate import Layouts

from .datasets import SETS, conversations, write_chats
from .report import output_to, print_table

LOG = Path("outputs") / f"bench-{HOST}.log"
LAYOUTS = ("host", "flatten")
# Padding does not depend on the model, so the smallest serves.
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def plan(config: Path, *flags: str) -> tuple[dict[str, Any], float]:
    start = time.perf_counter()
    output = subprocess.check_output([Path(sys.executable).with_name("smartpad"), "plan", config, "--json", *flags])
    return json.loads(output), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = [{"text": text} for chat in conversations(args.data, "alpaca") for _, text in chat]
        with output_to(LOG):
            model = models.save_model(folder / "model", texts, 2048, **SHAPE)
        for data_set in SETS:
            job = Job(
                model, write_chats(args.data, data_set, folder), folder, chat=True, accumulation=8, max_length=2048
            )
            data = plan(job.write_config(), "--data")[0]["data"]
            predicted = {each["layout"]: each["padding_share"] for each in data["layouts"]}
            for layout in LAYOUTS:
                keys = {"smartpad": {"batching": layout}, "overwrite_output_dir": True}
                with output_to(LOG):
                    replace(job, steps=-(-data["samples"] // 32), keys=keys).run()
                reported = json.loads((folder / "out" / "smartpad_report.json").read_text())["padding_share"]
                rows.append([data_set, layout, f"{predicted[layout]:.2%}", f"{reported:.2%}"])
        print(f"{HOST}. Without --data, `smartpad plan` takes {plan(job.write_config())[1]:.2f} s.")
    print_table(["Set", "Layout", "Predicted", "Reported"], rows)

    lengths = np.minimum(20 + np.random.default_rng(0).gamma(1.6, 130, (1_000_000, 1)).astype(int), 2048)
    for accumulation in (1, 8):
        facts = RunFacts(micro_batch=4, accumulation=accumulation, max_length=2048)
        start = time.perf_counter()
        Layouts(
            Data(lengths, lengths, 0), facts, expected_strategy(facts, Settings()), make_plan(facts, Settings())
        ).all(Sizing())
        print(f"A million samples at accumulation {accumulation} are simulated in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
