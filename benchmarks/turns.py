"""Times two trainings that take turns, a step at a time, so that whatever else the machine does slows both alike."""

import os
import time
from collections.abc import Callable, Sequence
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import numpy as np
from transformers import Trainer, TrainerCallback

from smartpad_plugin.patching import around

from .report import output_to
from .runs import LOG


class _Turn(TrainerCallback):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._start, self._generating = pipe, 0.0, 0.0

    def follow(self, trainer: Any) -> None:
        def generate(original: Any, *args: Any, **kwargs: Any) -> Any:
            start, result = time.process_time(), original(*args, **kwargs)
            self._generating += time.process_time() - start
            return result

        if hasattr(trainer, "_generate"):
            around(trainer, "_generate", generate)
            trainer.generation_config.use_cache = True  # Axolotl's model has it off, and would take minutes a step.
        trainer.add_callback(self)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        seconds = time.process_time() - self._start
        self._pipe.send((seconds, seconds - self._generating))
        self._pipe.recv()
        self._start, self._generating = time.process_time(), 0.0


def _side(train: Callable[[], Any], pipe: Connection) -> None:
    def follow(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _Turn(pipe).follow(trainer)
        return original(trainer, *args, **kwargs)

    original = Trainer.train
    with output_to(LOG), mock.patch.object(Trainer, "train", follow):
        train()


def in_turns(trainings: Sequence[Callable[[], Any]], rounds: int) -> Any:
    """CPU seconds by [training, round, with and without generation]. Each trains `rounds` steps after its first."""
    context, sides = get_context("spawn"), []
    try:
        for train in trainings:
            pipe, theirs = context.Pipe()
            sides.append((pipe, process := context.Process(target=_side, args=(train, theirs))))
            with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
                process.start()
            theirs.close()
            pipe.recv()
        seconds = np.zeros((len(sides), rounds, 2))
        for turn in range(rounds):
            for index, (pipe, _) in list(enumerate(sides))[:: -1 if turn % 2 else 1]:
                pipe.send(None)
                seconds[index, turn] = pipe.recv()
        for pipe, process in sides:
            pipe.send(None)
            process.join()
    except (EOFError, BrokenPipeError):
        raise SystemExit(f"A run ended early. See {LOG}.") from None
    finally:
        for _, process in sides:
            process.kill()
    return seconds


def ratio(peer: Any, ours: Any) -> str:
    """Of the times in all, and their range over the rounds."""
    return f"{peer.sum() / ours.sum():.2f}× ({min(peer / ours):.2f} to {max(peer / ours):.2f})"
