"""What an operator costs: its arithmetic, and the bytes that it moves in the device's memory."""

import torch
from torch import Tensor

from .values import Arguments, on_host

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_scaled_mm", "_grouped_mm")
_FACTORS = ("self", "mat1", "batch1", "mat2", "batch2")
# Of their first argument, these touch only the lines that they name.
_GATHERING = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_SCATTERING = ("scatter_", "scatter_add_", "index_add_", "index_copy_", "index_fill_", "index_put_", "_index_put_impl_")
# These write over their first argument.
_OVERWRITING = ("copy_", "fill_", "zero_")
# A backward pass has five products for the forward pass's two.
_BACKWARD_ATTENTION = 2.5


def moved_bytes(name: str, given: Arguments, inputs: list[Tensor], results: list[Tensor]) -> int:
    """Each input is read once, and each result written once. A copy from or to the host has a timeline of its own."""
    if name == "copy_" and not all(tensor.is_cuda for tensor in inputs):
        return 0
    if given.get("out") is not None:
        inputs = inputs[:-1]
    if name in _GATHERING:
        inputs = inputs[1:] + results
    elif name in _SCATTERING:
        inputs, results = inputs[1:] + inputs[-1:], inputs[-1:]
    elif name in _OVERWRITING or given.get("beta") == 0:
        inputs = inputs[1:]
    elif name.startswith("_fused_adam"):  # Its schema also lists the gradients, which only a loss scaler changes.
        results = [*given["self"], *given["exp_avgs"], *given["exp_avg_sqs"]]
    elif name == "nll_loss_backward":  # It takes only a shape from the log-probabilities.
        inputs = inputs[2:]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs + results)


def product_flops(name: str, given: Arguments, results: list[Tensor]) -> tuple[int, torch.dtype] | None:
    """Of a matrix product or a convolution, with the type of its factors."""
    if name in _PRODUCTS:
        left, right = [given[key] for key in _FACTORS if key in given][-2:]
        # In a grouped product with a matrix on either side, each line of that matrix meets only one group.
        batch = len(left) if left.ndim == right.ndim == 3 else 1
        return 2 * batch * left.shape[-2] * left.shape[-1] * right.shape[-1], left.dtype
    if name in ("convolution", "convolution_backward"):
        output = results[0] if name == "convolution" else given["grad_output"]
        sweeps = 1 if name == "convolution" else sum(given["output_mask"][:2])
        positions, weight = (given["input"] if given["transposed"] else output).numel(), given["weight"]
        return 2 * sweeps * positions * weight.shape[1:].numel(), weight.dtype
    return None


def attention_flops(name: str, given: Arguments) -> float:
    heads, size = given["query"].shape[-2:]
    return (
        2
        * _pairs(given)
        * heads
        * (size + given["value"].shape[-1])
        * (_BACKWARD_ATTENTION if "backward" in name else 1)
    )


def _pairs(given: Arguments) -> float:
    """Of a query and a key that it sees. A kernel that gets a mask computes them all."""
    query, key, left = given["query"], given["key"], given.get("window_size_left")
    if given.get("cum_seq_q") is None:
        queries, keys = (torch.full([len(query)], states.shape[1], dtype=torch.float64) for states in (query, key))
    else:
        queries, keys = (on_host(given[name]).diff().double() for name in ("cum_seq_q", "cum_seq_k"))
    if not (given.get("is_causal") or given.get("custom_mask_type")):
        return float(queries @ keys)
    window = torch.inf if left is None or left < 0 else left + 1
    return float((_causal_pairs(keys, window) - _causal_pairs((keys - queries).clamp_min(0), window)).sum())


def _causal_pairs(tokens: Tensor, window: float) -> Tensor:
    """Among the first `tokens` of a sequence, each of which sees at most `window` keys."""
    growing = tokens.clamp_max(window)
    return growing * (growing + 1) / 2 + (tokens - growing) * growing
