"""What laying out and counting a step cost, beside the time of that step, for one rank and for a simulated cluster."""

import logging
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerControl, TrainingArguments

from harness.models import build_model
from smartpad_plugin import RunConfig, RunFacts, Settings, SmartPadCollator
from smartpad_plugin.passes.build import Pass, build_pass
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.run import RankZeroLog, Run
from smartpad_plugin.samples.rows import take_samples
from smartpad_plugin.samples.samples import Samples
from smartpad_plugin.step.exchange import POOL_SIZE
from smartpad_plugin.step.layout import StepLayout
from smartpad_plugin.step.partition import assign_to_ranks
from smartpad_plugin.trainer.attachment import Attachment
from smartpad_plugin.trainer.reporter import Reporter

from .attached import Case, alpaca_lengths
from .meter import tokens_per_second
from .report import print_table

ROWS, ACCUMULATION, RANKS = 4, 8, 1024


def timed(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return median(once() for _ in range(50))


def counted_step(tokenizer: Any, passes: list[Pass]) -> Callable[[], None]:
    """All that the report adds to a step that logs."""
    trainer = Trainer(build_model(), TrainingArguments("outputs", report_to="none"), processing_class=tokenizer)
    run = Run(RunConfig(Settings(), RunFacts()), create_manager(), RankZeroLog(logging.getLogger(__name__)))
    attachment = Attachment(trainer, run)
    reporter = Reporter(attachment)

    def step() -> None:
        for step_pass in passes:
            with attachment.counter.counting(step_pass) as counts:
                attachment.counter.add(counts)
        reporter.on_step_end(trainer.args, trainer.state, TrainerControl(should_log=True))
        reporter.add_to_log(lambda logs: None, {"loss": 1.0})

    return step


def laid_out(batches: list[dict[str, Any]], flatten: bool) -> list[Pass]:
    samples = take_samples(batches, 1).over_labels([None] * len(batches))
    layout = StepLayout(Rounding(32, 8), flatten)
    drawn = layout.drawn(samples.lengths, samples.sizes)
    shapes = layout.merged(samples.lengths, samples.sizes, drawn.largest, drawn, list)
    return [build_pass(samples, shape, 0, target_multiple=8) for shape in shapes]


def tries(tokens: int) -> dict[str, list[dict[str, Any]]]:
    """Steps of about this many tokens, as one batch each."""
    rng = np.random.default_rng(0)

    def step(length: int, start: int) -> list[dict[str, Any]]:
        ids = torch.from_numpy(rng.integers(3, 100_000, (tokens // length, length)))
        ids[:, :start] = ids[0, :start]
        return [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}]

    return {
        "rows of 250, nothing shared": step(250, 0),
        "rows of 1,250 that share 1,000": step(1250, 1000),
        "8 equal rows": step(tokens // 8, tokens),
    }


def time_tries(seconds_per_token: float) -> None:
    table = []
    for tokens in (10_000, 1_000_000):
        for name, batches in tries(tokens).items():
            seconds = timed(partial(Samples.trie.func, take_samples(batches, 1))) / tokens
            table.append([name, f"{tokens:,}", f"{seconds * 1e9:.1f} ns", f"{seconds / seconds_per_token:.4%}"])
    print_table(
        ["Building the trie", "Tokens", "Time for a token", "Share of a step"], sorted(table, key=itemgetter(0))
    )


def main() -> None:
    tokenizer, lengths = alpaca_lengths(None)
    meter = Case(lengths, ROWS, ACCUMULATION, 4, settings={}).run(tokenizer)
    step = median(meter.seconds[meter.warm_up :])
    cluster = np.random.default_rng(0).choice(lengths, (RANKS, ROWS * ACCUMULATION))
    collate = SmartPadCollator(tokenizer, 32)
    batches = [
        collate([{"input_ids": [5] * length, "labels": [5] * length} for length in rows])
        for rows in cluster[0].reshape(-1, ROWS).tolist()
    ]
    assigning = timed(lambda: assign_to_ranks(cluster[:POOL_SIZE].ravel(), POOL_SIZE))
    reporting = timed(counted_step(tokenizer, laid_out(batches, flatten=True)))
    table = []
    for name in ("flatten", "regroup"):
        own = timed(partial(laid_out, batches, flatten=name == "flatten"))
        for ranks, seconds in ((1, own), (RANKS, own + assigning)):
            table.append([name, ranks, f"{seconds * 1e3:.2f} ms", f"{seconds / step:.2%}"])
    table.append(["counting and logging", 1, f"{reporting * 1e3:.2f} ms", f"{reporting / step:.2%}"])
    print(f"A step takes {step:.2f} s. Traffic between ranks is not simulated.")
    print_table(["Work", "Ranks", "Time", "Share of a step"], table)
    time_tries(1 / tokens_per_second([meter]))

    pools = cluster.reshape(-1, POOL_SIZE * cluster.shape[1])
    busiest = max(pool[np.array(assign_to_ranks(pool, POOL_SIZE))].sum(axis=1).max() for pool in pools)
    mean = cluster.sum(axis=1).mean()
    print(f"The busiest of {RANKS} ranks has {cluster.sum(axis=1).max() / mean:.2f}× the mean tokens as drawn,")
    print(f"and {busiest / mean:.2f}× after assigning samples to ranks.")


if __name__ == "__main__":
    main()
