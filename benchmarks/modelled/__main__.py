"""Prints modelled speed, memory and the longest sample that trains, for stock and smartpad."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from harness import gpu

from ..report import print_table
from .figures import Figures
from .jobs import longest, speed
from .planned import plan_for
from .workloads import SETUPS, WORKLOADS

SIDES = {"stock": True, "smartpad": False}


def speed_row(name: str, gigabytes: int, stock: Figures | None, ours: Figures | None) -> list[str]:
    def cell(template: str, unit: float = 1, *fields: str) -> str:
        values = (side and [getattr(side, field) / unit for field in fields] for side in (stock, ours))
        return " → ".join(template.format(*own) if own else "OOM" for own in values)

    planned = plan_for(WORKLOADS[name], gigabytes)["modelled_speedup"]
    return [
        f"`{name}`",
        str(gigabytes),
        cell("{:,.0f}", 1, "tokens_per_second"),
        f"{ours.tokens_per_second / stock.tokens_per_second:.2f}×" if stock and ours else "",
        f"{planned:.2f}×" if stock and planned else "",
        cell("{:.0%}", 1, "product_share"),
        cell("{:.1f}", 2**30, "peak_reserved"),
        cell("{:.2f}", 2**30, "least_free"),
        cell("{:.0f}, {:.0f}", 1, "step_retries", "allocator_retries"),
        cell("{:.2f}", 1, "step_seconds"),
        cell("{:.2f}", 1, "python_seconds"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="the workloads to time")
    parser.add_argument("--longest", nargs="*", choices=SETUPS, default=list(SETUPS), help="where to seek that sample")
    parser.add_argument("--gigabytes", nargs="+", type=int, default=[24, 80], help="the GPUs' memory, in GiB")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    if missing := gpu.runtime.missing():
        raise SystemExit(f"The simulated GPU needs {missing}.")
    timed, sought = (list(product(names, args.gigabytes)) for names in (args.speed, args.longest))
    pool = ThreadPoolExecutor(args.jobs)
    try:
        speeds = [[pool.submit(speed, *case, stock) for stock in SIDES.values()] for case in timed]
        lengths = [[pool.submit(longest, *case, stock) for stock in SIDES.values()] for case in sought]
        print(
            "Modelled, not measured. Each cell has stock → smartpad. Retries are those of steps and of the allocator."
        )
        header = [
            "Workload",
            "GiB",
            "Tokens/s",
            "Gain",
            "By plan",
            "In products",
            "Peak reserved, GiB",
            "Least free, GiB",
        ]
        rows = [speed_row(*case, *(side.result() for side in sides)) for case, sides in zip(timed, speeds, strict=True)]
        if rows:
            print_table([*header, "Retries", "A step, s", "Python's CPU time in it, s"], rows)
        rows = [
            [SETUPS[name].title, gigabytes, *(side.result() for side in sides)]
            for (name, gigabytes), sides in zip(sought, lengths, strict=True)
        ]
        if rows:
            print_table(["The longest sample: by plan → as trained", "GiB", *SIDES], rows)
    finally:
        pool.shutdown(cancel_futures=True)  # An error shows at once.
    for name in args.speed:
        workload = WORKLOADS[name]
        print(f"{name}: {workload.setup.title}; {workload.title}, {workload.micro_batch} × {workload.accumulation}")


if __name__ == "__main__":
    main()
