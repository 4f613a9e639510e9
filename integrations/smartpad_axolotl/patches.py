"""Every touch of Axolotl's private names."""

from collections.abc import Callable
from typing import Any

from smartpad_plugin.data.collation.collator import SmartPadCollator
from smartpad_plugin.data.collation.multiple import with_multiple
from smartpad_plugin.patching import around, patch_attr


def show_host_collator_to_sampler(trainer: Any, multiple: int) -> None:
    """`balance_labels` refuses any collator but the host's own, and chooses a step's samples by its `multiple`."""

    def with_host_collator(get_sampler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        collator = trainer.data_collator
        if isinstance(collator, SmartPadCollator) and collator.fallback is not None:
            collator = with_multiple(collator.fallback, multiple)
        with patch_attr(trainer, data_collator=collator):
            return get_sampler(*args, **kwargs)

    if getattr(trainer.args, "balance_labels", False):
        around(trainer, "_get_train_sampler", with_host_collator)


def give_tiled_mlps_one_row(model: Any) -> int:
    """Return how many there are. Their backward pass takes each tile for one stretch of memory, as it is in one row."""
    tiled = [
        module for module in model.modules() if getattr(type(module).forward, "__name__", "") == "tiled_mlp_forward"
    ]
    for module in tiled:
        around(module, "forward", _in_one_row)
    return len(tiled)


def _in_one_row(forward: Callable[..., Any], states: Any) -> Any:
    """A block of experts may also return its router's logits, which have a line for each token either way."""
    output = forward(states.flatten(0, 1)[None] if states.ndim == 3 else states)
    shape = (*states.shape[:-1], -1)
    return (output[0].reshape(shape), *output[1:]) if isinstance(output, tuple) else output.reshape(shape)


def configure_warm_up(builder: Any, steps: int) -> dict[str, Any]:
    """The training arguments that the host derives from a step total. `builder` needs only a `cfg`."""
    from axolotl.core.builders.base import TrainerBuilderBase

    arguments: dict[str, Any] = {}
    TrainerBuilderBase._configure_warmup_and_logging(builder, steps, arguments)
    return arguments
