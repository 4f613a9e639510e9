"""Reads the demo sets in the `data` folder of hiyouga/LLaMA-Factory."""

import json
from pathlib import Path
from typing import Any

SETS = {"alpaca": "alpaca_en_demo.json", "glaive": "glaive_toolcall_en_demo.json"}

Conversation = list[tuple[str, str]]


def load(folder: Path, name: str) -> list[dict[str, Any]]:
    path = folder / {**SETS, "dpo": "dpo_en_demo.json"}[name]
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Pass the `data` folder of LLaMA-Factory's repository as DATA.")
    return json.loads(path.read_text(encoding="utf-8"))


def preference_pairs(folder: Path) -> list[dict[str, str]]:
    """In a format that both hosts read: a prompt of several turns becomes one text."""

    def pair(row: dict[str, Any]) -> dict[str, str]:
        prompt = "\n".join(turn["value"] for turn in row["conversations"])
        answers = {side: row[side]["value"] for side in ("chosen", "rejected")}
        return {"system": "", "instruction": prompt, "input": "", "output": "", **answers}

    return [pair(row) for row in load(folder, "dpo")]


def conversations(folder: Path, name: str) -> list[Conversation]:
    return [as_conversation(row) for row in load(folder, name)]


def write_chats(folder: Path, name: str, target: Path) -> Path:
    """Write a set into `target` in a format that both hosts read."""
    path = target / f"{name}.json"
    path.write_text(json.dumps(as_messages(conversations(folder, name))))
    return path


def as_messages(chats: list[Conversation]) -> list[dict[str, Any]]:
    return [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]


def as_conversation(row: dict[str, Any]) -> Conversation:
    if "conversations" not in row:
        return [("user", f"{row['instruction']}\n{row['input']}".strip()), ("assistant", row["output"])]
    roles = {"gpt": "assistant", "function_call": "assistant"}
    return [("system", row["tools"]), *((roles.get(t["from"], "user"), t["value"]) for t in row["conversations"])]


def tokenise(tokenizer: Any, chats: list[Conversation], limit: int = 2048) -> list[dict[str, list[int]]]:
    """ChatML, with labels on the assistant's turns."""
    samples = []
    for chat in chats:
        ids, labels = [], []
        for role, text in chat:
            turn = tokenizer.encode(f"<|im_start|>{role}\n{text}<|im_end|>\n", add_special_tokens=False)
            ids += turn
            labels += turn if role == "assistant" else [-100] * len(turn)
        samples.append({"input_ids": ids[:limit], "attention_mask": [1] * len(ids[:limit]), "labels": labels[:limit]})
    return samples
