"""Real torchao float8 layers on a CPU, held to CUDA's rule on shapes.

CPU kernels accept any shape. The meta device checks shapes as CUDA does, so each product is first replayed there.
Its values then come from float32, since the CPU's float8 kernel takes hundreds of times as long.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

MISALIGNED = "divisible by 16"


def to_float8(model: Any, recipe: str = "tensorwise", all_gather: bool = False) -> None:
    """Convert the language model's layers, as accelerate does: not the output layer, and no vision tower.

    With `all_gather`, FSDP2 gathers the weights in float8.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def in_decoder(module: Any, name: str) -> bool:
        return "layers." in name and "visual" not in name and "lora_" not in name

    config = replace(Float8LinearConfig.from_recipe_name(recipe), enable_fsdp_float8_all_gather=all_gather)
    convert_to_float8_training(model, module_filter_fn=in_decoder, config=config)


@contextmanager
def cuda_shape_rule() -> Iterator[list[torch.Size]]:
    """Yields the shapes of the products that were checked."""
    real, checked = torch._scaled_mm, []

    def on_meta(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")

    def scaled_mm(a: torch.Tensor, b: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        expected = real(on_meta(a), on_meta(b), **{name: on_meta(value) for name, value in kwargs.items()})
        checked.append(a.shape)
        with torch.autocast("cpu", enabled=False):
            product = a.float() @ b.float() * kwargs["scale_a"] * kwargs["scale_b"]
        return (product if kwargs["bias"] is None else product + kwargs["bias"]).to(expected.dtype)

    with mock.patch.object(torch, "_scaled_mm", scaled_mm):
        yield checked
