"""The process in which a host tokenises or trains for the command line."""

import json
import os
import pickle
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml

from ..config.settings import UNCUT
from ..estimate.data import save_data, save_packs, with_saved_ids
from ..plugins import create_manager
from ..report.file import write_atomically
from ..trial.driver import Driver, driver_for, shuffled


def tokenise(driver: Driver, folder: Path, config: dict[str, Any], limit: int, packs: bool) -> dict[str, Any]:
    cut, whole = (
        driver.tokenise(driver.without_packing(config), length_limit, folder) for length_limit in (limit, UNCUT)
    )
    save_data(folder, cut, shuffled(len(cut.lengths), cut.seed), whole)
    if packs and (pack := getattr(driver, "packed", None)):
        save_packs(folder, pack(config, with_saved_ids(folder, cut), folder))
    before, after = (int(samples.lengths.sum()) + samples.held_out_tokens for samples in (whole, cut))
    return {"cut_tokens": max(before - after, 0)}


def train(driver: Driver, folder: Path, config: dict[str, Any], steps: int, rounds_otherwise: bool) -> dict[str, Any]:
    from ..compare.gathers import gathering_in_order
    from ..compare.recorder import record_training

    path = folder / f"config{os.environ.get('RANK', '')}.yaml"
    path.write_text(yaml.safe_dump(driver.trial_config(config, steps, folder)), encoding="utf-8")
    with gathering_in_order() if config.get("deepspeed") else nullcontext():
        return record_training(lambda: driver.train(path), rounds_otherwise)


def main(folder: Path) -> None:
    task = pickle.loads((folder / "task.pickle").read_bytes())
    try:
        driver = driver_for(create_manager(), task.pop("host"))
        work: Any = {"tokenise": tokenise, "train": train}[task.pop("name")]
        result = work(driver, folder, **task)
    except Exception as error:
        write_atomically(folder / "error.txt", f"{type(error).__name__}: {error}"[:2000])
        raise
    if os.environ.get("RANK", "0") == "0":
        write_atomically(folder / "result.json", json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
