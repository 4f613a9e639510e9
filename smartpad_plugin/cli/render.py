"""Prints a plan for people. It gets what `--json` prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..estimate.memory import GIB
from .terminal import columns, literal

Result = Mapping[str, Any]

_BAR = 48
_HEADER = ("for each step", "passes", "positions", "padding", "shared", "logits", "estimated\nspeed", "same\ncurve")
_GPU_HEADER = (
    "GPU",
    "stock\nfits",
    "smartpad\nfits",
    "stock's\nlongest",
    "smartpad's\nlongest",
    "host RAM\nfor that",
    "modelled\nspeed",
)
_NAMES = {"stock": "today", "host": "aligned only", "packs": "packs laid out", "calls": "within calls"}
_GAINS = {
    "padding": "less padding",
    "calls": "less padding within each call",
    "multiple": "less padding by a smaller multiple",
    "passes": "fewer passes",
    "prompts": "shared prompts",
    "logits": "fewer logits",
    "layers": "less recomputation",
    "sharding": "sharded passes",
    "packing": "packing",
    "grouping": "length grouping",
}


def print_plan(result: Result) -> None:
    console, data = Console(highlight=False), result.get("data")
    if result["fits"] is False:
        console.print(literal(result["verdict"]), style="bold red")
    else:
        console.print(literal(f"{result['verdict']} {data['saving'] if data else ''}".strip()), style="bold")
        if result["doubt"]:
            console.print(result["doubt"])
    _print_list(console, "warnings", result["warnings"], "bold yellow")
    if result["memory"]:
        _print_gpus(console, result["gpus"], result["memory"], data is not None)
    if data:
        _print_layouts(console, data)
    if result["stage"] is None:
        return
    summary, packing = _grid(), result["packing"]
    summary.add_row("run", literal(f"{result['host']}, {result['stage']}"))
    summary.add_row("pad_to_multiple_of", Text(str(result["pad_to_multiple_of"]), style="bold green"))
    summary.add_row("pad token", literal(result["pad_token"] or "not known yet"))
    summary.add_row("padding side", f"{result['padding_side']}, and left for generation")
    batching = "host, without padding within each call" if result["level"] == "call" else result["batching"]
    summary.add_row("batching", "packing" if packing and packing["training"] else batching)
    console.print("", summary)
    _print_list(console, "why", result["reasons"], "bold")


def print_line(result: Result) -> None:
    if "error" in result:
        said = f"error: {result['error']}"
    elif result["fits"] is False:
        said = result["verdict"].removeprefix("This run ")
    elif result["gains"]:
        unless = "" if result["model_is_known"] else ", if this is a text model that smartpad knows"
        said = (
            f"{', '.join(map(_GAINS.__getitem__, result['gains']))}{unless}. {result.get('data', {}).get('saving', '')}"
        )
    else:
        said = f"no gain: {result['verdict'].partition(': ')[2].split('. ')[0].removesuffix('.')}."
    Console(highlight=False).print(literal(f"{result['config']}: {said}".strip()), soft_wrap=True)


def print_tally(results: Sequence[Result]) -> None:
    training = [result for result in results if result.get("stage")]
    counts = Counter(gain for result in training for gain in result["gains"])
    parts = ", ".join(f"{count} by {_GAINS[gain]}" for gain, count in counts.most_common())
    gaining = sum(bool(result["gains"]) for result in training)
    tally = f"{gaining} of the {len(training)} runs that smartpad supports gain"
    unread = sum(bool(result["gains"]) and not result["model_is_known"] for result in training)
    detail = f": {parts}" * bool(parts) + f". That is unsure for {unread}, whose model's config is unread" * bool(
        unread
    )
    Console(highlight=False).print(f"\n{tally}{detail}.")


def _print_list(console: Console, title: str, lines: Sequence[str], style: str) -> None:
    if lines:
        console.print(f"\n{title}", style=style)
        items = _grid(gap=1)
        for line in lines:
            items.add_row("-", literal(line))
        console.print(items)


def _print_gpus(console: Console, gpus: Sequence[Result], memory: Result, with_data: bool) -> None:
    if "unknown" in memory:
        console.print("", literal(f"There is no table by GPU: {memory['unknown']}."), sep="\n")
        return
    rows = [
        [
            f"{gpu['bytes'] / GIB:.3g} GB",
            "yes" if gpu["stock_fits"] else "no",
            f"with {_ram(gpu['host_ram_bytes'])} of RAM" if gpu["host_ram_bytes"] else "yes" if gpu["fits"] else "no",
            *(f"{gpu[key]:,}" if gpu[key] else "none" for key in ("stock_longest", "longest")),
            _ram(gpu["longest_host_ram_bytes"]),
            f"{gpu['modelled_speedup']:.2f}×" if gpu["modelled_speedup"] else "",
        ]
        for gpu in gpus
    ]
    ranks = f" on each of {memory['world_size']} GPUs" if memory["world_size"] > 1 else ""
    notes = [f"Weights, gradients and optimizer take {memory['weight_bytes'] / GIB:,.1f} GiB{ranks}."]
    if with_data:
        notes.append(f"The longest sample has {memory['length']:,} tokens.")
    else:
        notes.append(f"Without `--data`, every sample counts as {memory['length']:,} tokens with a label.")
    notes.append("The speed is modelled for an H100, as if stock fitted. A slower GPU gains less from fewer passes.")
    notes += ["For this kind of model or sharding, the figures are rough."] * memory["is_rough"]
    console.print("", columns(_GPU_HEADER, rows), "", literal(" ".join(notes)), sep="\n")


def _ram(size: int) -> str:
    return f"{-(-size // GIB)} GiB" if size else ""


def _print_layouts(console: Console, data: Result) -> None:
    rows = [
        [
            _NAMES.get(layout["layout"], layout["layout"]) + (" *" if layout["layout"] == data["expected"] else ""),
            f"{layout['passes_per_step']:,.1f}",
            f"{layout['positions_per_step']:,.0f}",
            f"{layout['padding_share']:.1%}",
            f"{layout['shared_token_share']:.0%}",
            f"{layout['logits_per_step']:,.0f}",
            f"{layout['estimated_speedup']:.2f}×",
            "yes" if layout["same_loss_curve"] else "no",
        ]
        for layout in data["layouts"]
    ]
    console.print("", columns(_HEADER, rows))
    notes = [
        "* is what this config gets, and `today` is the host without smartpad. Shared tokens are in a common start, "
        "which is computed once. The estimate counts the multiplications of layers, attention, recomputation and the "
        "output layer. On a GPU, passes may merge further."
    ]
    if off := data.get("without_packing"):
        notes.append(
            f"The rows above `regroup` have the host's own packing. With that off and `gradient_accumulation_steps: "
            f"{off['gradient_accumulation_steps']}`, a step holds as many tokens, and `auto` gives `{off['layout']}`."
        )
    elif data["expected"] is None:
        notes.append("No row shows the host's own packs as this config gets them.")
    notes += [data["memory"]["summary"]] if data["memory"] and data["memory"]["longest_fits"] else []
    notes += [_repeats(data["repeats"])] if data["repeats"] else []
    console.print("", *map(literal, notes), sep="\n")
    _print_lengths(console, data)


def _repeats(repeats: Result) -> str:
    within, over = repeats["within_steps"], repeats["over_the_set"]
    said = f"{within:.0%} of the tokens repeat within a step, and {over:.0%} over the whole set."
    if grouped := repeats["group_by_prefix"]:
        said += (
            f" `smartpad.batching: group_by_prefix` would share {grouped['shared_token_share']:.0%}, and train "
            f"{grouped['estimated_speedup']:.2f}× as fast again by the arithmetic, but it changes the loss curve."
        )
    return said


def _print_lengths(console: Console, data: Result) -> None:
    samples, tokens = data["samples"], data["real_tokens"]
    labelled = data["labelled_tokens"] / tokens
    epoch = f"{data['steps']:,} steps and {tokens:,} tokens, {labelled:.0%} labelled"
    console.print(f"\n[bold]lengths[/] of {samples:,} samples. An epoch has {epoch}.")
    most = max(bucket["samples"] for bucket in data["histogram"])
    bars = Table.grid(Column(justify="right", no_wrap=True), Column(justify="right", no_wrap=True), padding=(0, 1))
    block = "█" if console.encoding.startswith("utf") else "#"
    for bucket in data["histogram"]:
        bar = Text(block * -(-_BAR * bucket["samples"] // most), style="cyan")
        bars.add_row(f"{bucket['from']:,}-{bucket['to']:,}", f"{bucket['samples']:,}", bar)
    console.print(bars)


def _grid(gap: int = 2) -> Table:
    return Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, gap))
