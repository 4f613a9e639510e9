"""Model-written agent traces and multi-turn reasoning data, as lists of messages of which the last is learned.

`python -m harness.conversations agents 200 traces.json` writes a set.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from .data import write

Message = dict[str, str]
Row = dict[str, list[Message]]

_ITEMS = ("bolts", "cables", "filters", "gaskets", "hinges", "lamps", "pumps", "seals", "tiles", "valves")
_PLACES = ("north", "south", "east", "west", "harbour", "airport", "hill", "river")
_ACTIONS = ("count", "reserve", "release", "price", "reorder", "audit", "move", "inspect")
_TUTOR = "You keep a warehouse's books. Think first, and then give the new totals."


def agent_traces(count: int, seed: int = 0, tools: int = 8, attempts: int = 4) -> list[Row]:
    """All begin with the same tools. Each task has several attempts, which are neighbours in the list."""
    rng, rows = random.Random(seed), list[Row]()
    system = "You can call these tools.\n" + "\n".join(json.dumps(_tool(number)) for number in range(tools))
    while len(rows) < count:
        item, places = rng.choice(_ITEMS), rng.sample(_PLACES, 4)
        task = f"Order {rng.randrange(10_000, 100_000)} needs {rng.randint(20, 900)} {item}. "
        task += " ".join(f"The {place} store had {rng.randint(5, 400)} last week." for place in places)
        for _ in range(attempts):
            calls = [_call(rng, rng.randrange(tools), item, place) for place in rng.sample(places, rng.randint(2, 4))]
            rows.append(
                {"messages": [_says("system", system), _says("user", task), _says("assistant", "\n".join(calls))]}
            )
    return rows[:count]


def reasoning(count: int, seed: int = 0) -> list[Row]:
    """A row for each turn of a conversation. As in reasoning models' templates, earlier turns lose their thinking."""
    rng, rows = random.Random(seed), list[Row]()
    while len(rows) < count:
        stock, history = {item: rng.randint(200, 900) for item in rng.sample(_ITEMS, 3)}, [_says("system", _TUTOR)]
        opening = f"Ledger {rng.randrange(10_000, 100_000)}: the {rng.choice(_PLACES)} store has {_listed(stock)}. "
        for _ in range(rng.randint(2, 6)):
            changes = {item: rng.randint(-30, 60) for item in rng.sample(sorted(stock), 2)}
            news = (f"{abs(change)} {item} {'leave' if change < 0 else 'arrive'}" for item, change in changes.items())
            history.append(_says("user", f"{opening}Now {' and '.join(news)}. What is in stock?"))
            sums = [f"{item}: {stock[item]} {change:+} = {stock[item] + change}." for item, change in changes.items()]
            stock |= {item: stock[item] + change for item, change in changes.items()}
            answer, opening = f"It has {_listed(stock)}.", ""
            rows.append({"messages": [*history, _says("assistant", f"<think>{' '.join(sums)}</think>{answer}")]})
            history.append(_says("assistant", answer))
    return rows[:count]


def tokenised(rows: list[Row], tokenizer: Any) -> list[dict[str, list[int]]]:
    """In ChatML, with labels on the last message."""
    samples = []
    for row in rows:
        *earlier, last = (f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in row["messages"])
        prompt, answer = (tokenizer(text, add_special_tokens=False).input_ids for text in ("".join(earlier), last))
        samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return samples


def _says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _listed(stock: dict[str, int]) -> str:
    return ", ".join(f"{count} {item}" for item, count in stock.items())


def _name(number: int) -> str:
    return f"{_ACTIONS[number % len(_ACTIONS)]}_stock_v{1 + number // len(_ACTIONS)}"


def _tool(number: int) -> dict[str, Any]:
    parameters = {"item": "the article's name", "store": "where it is kept", "amount": "how many pieces"}
    action = _ACTIONS[number % len(_ACTIONS)]
    return {"name": _name(number), "description": f"Use this to {action} an article.", "parameters": parameters}


def _call(rng: random.Random, number: int, item: str, place: str) -> str:
    return json.dumps(
        {"name": _name(number), "arguments": {"item": item, "store": place, "amount": rng.randint(1, 300)}}
    )


if __name__ == "__main__":
    sets: dict[str, Any] = {"agents": agent_traces, "reasoning": reasoning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=sets)
    parser.add_argument("count", type=int)
    parser.add_argument("file", type=Path)
    given = parser.parse_args()
    write(given.file, sets[given.kind](given.count))
