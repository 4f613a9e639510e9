"""The planner's CPU time beside the time that it predicts for the step, for Llama-3.1-8B with LoRA on an H100."""

import time
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from smartpad_plugin import ModelSupport
from smartpad_plugin.config.dimensions import Dimensions
from smartpad_plugin.models.loads import PassLoads
from smartpad_plugin.models.loss.objective import Tokens
from smartpad_plugin.models.runner import ModelSetup
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.probe.made_up import made_up
from smartpad_plugin.step.costs import H100, Costs, rates_of
from smartpad_plugin.step.ladder import ladder_of
from smartpad_plugin.step.layout import StepLayout
from smartpad_plugin.step.memory import MOST_READINGS, Load, MemoryModel, Reading
from smartpad_plugin.step.plan import Limits, Pool, share_out
from smartpad_plugin.step.planner import Planner

from .modelled.workloads import LLAMA_8B
from .report import print_table

COSTS = Costs(
    Dimensions(32, 4096, 128_256, 4096, 1024, 14_336, 1, 1, 128),
    rates_of("cuda", H100, 2),
    2,
    2,
    "fused",
    fused_norms=True,
)
LADDER = ladder_of(32, 0, keeps=True, recomputes=True, tiles=True, offloads=True)
# Samples in a step, and their median length.
STEPS = [(8, 170), (128, 170), (2000, 170), (2000, 12), (8000, 12), (32_000, 12)]
FREE_GIGABYTES = {24: 6, 80: 58}


def measure(setup: ModelSetup, count: int, length: int, room: float) -> tuple[float, float, int]:
    """Return the planner's seconds, the step's, and its passes. The estimate stands in for the measured passes."""
    lengths = np.random.default_rng(0).lognormal(np.log(length), 0.7, (count, 1)).astype(int) + 2
    samples, largest = made_up(lengths.tolist(), 128_256, torch.device("cpu")), int(lengths.max())
    load_of, layout = PassLoads(samples, setup, True, in_one_kernel=True), StepLayout(Rounding(32, 8), flatten=True)
    (share,) = share_out(Pool(lengths, [1] * count), layout, True, 0)

    def cut(budget: int) -> list[Load]:
        return list(map(load_of, share.cut(Limits(budget, largest))))

    memory = MemoryModel()
    for load in (cut(4 * largest) * MOST_READINGS)[:MOST_READINGS]:
        peaks = COSTS.peaks(load, LADDER, training=True)
        memory.add(Reading(load, False, LADDER.host, peaks, np.full_like(peaks, peaks[LADDER.host])))
    planner, times = Planner(COSTS, LADDER, room, room, largest, memory=memory), []
    for _ in range(5):
        start = time.process_time()
        loads = cut(planner.budget(share.cuts(largest, load_of)))
        rungs = [planner.choose(load).rung for load in loads]
        times.append(time.process_time() - start)
    seconds = sum(COSTS.seconds(load, LADDER.saves(rung), 32) for load, rung in zip(loads, rungs, strict=True))
    return median(times), seconds, len(loads)


def main() -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA_8B)).requires_grad_(False)
    setup, rows = ModelSetup({model: ModelSupport()}, Tokens("smartpad", skips=True), multiple=8), []
    for gigabytes, free in FREE_GIGABYTES.items():
        for count, length in STEPS:
            own, step, passes = measure(setup, count, length, free * 1e9)
            rows.append([gigabytes, f"{count:,}", length, passes, f"{own * 1e3:,.1f} ms", f"{own / step:.2%}"])
    print_table(["GiB", "Samples", "Median length", "Passes", "CPU time", "Share of the step"], rows)


if __name__ == "__main__":
    main()
