"""The weighted cross-entropy of an output layer, computed a chunk of positions at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...hooktypes import ModelSupport
from ...passes.build import Targets
from ...patching import Method
from ...planning.rounding import round_up
from ..float32_sums import summing_gradients
from ..parts import compute_dtype

# Each chunk sweeps the whole weight and its gradient. So its logits may take what one float32 copy of the host's would,
# of which the host holds three, within these bounds. The upper one is 4,096 positions of 128,000 words in 16 bits.
CHUNK_BYTES = (1 << 27, 1 << 30)
# A chunk's softmax is in float32, for this much at a time.
SOFTMAX_BYTES = 1 << 28
# A chunk's part of the weight's gradient is added to their sum in float32, this much at a time.
PRODUCT_BYTES = 1 << 27
# Every FP8 recipe's multiple divides this.
_CHUNK_MULTIPLE = 128
# Float16 needs a loss scale, which only the backward pass knows. So each side of a product gets a scale of its own: the
# largest under which no sum can overflow.
_SLOPE_SCALE, _SUM_SCALE = 256, 128


def is_plain_linear(layer: nn.Module, forward: Method) -> bool:
    """Whether the layer's `forward` does nothing but multiply by an ordinary tensor, and add a bias."""
    multiplies = getattr(forward, "__func__", None) is nn.Linear.forward
    return multiplies and type(layer.weight) in (nn.Parameter, Tensor)


def linear_loss(layer: nn.Module, hidden: Tensor, targets: Targets, support: ModelSupport) -> Tensor:
    """For a plain linear layer. `hidden` has a line for each target. It costs no more products than full logits."""
    return _LinearLoss.apply(hidden, layer.weight, layer.bias, targets, support, torch.is_grad_enabled())


def loss_through_layer(
    layer: nn.Module,
    forward: Callable[..., Tensor],
    vocabulary: int | None,
    hidden: Tensor,
    targets: Targets,
    support: ModelSupport,
) -> Tensor:
    """For any other layer, such as one in FP8 or with an adapter. Without a `vocabulary` there is only one chunk.

    Each chunk but the last runs again in the backward pass.
    """
    size = (
        _chunk_size(len(targets.labels), targets.host_positions, vocabulary, torch.float32)
        if vocabulary
        else len(hidden)
    )

    def of_chunk(states: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        logits = finish_logits(forward(states[None])[0], support).float()
        return (nn.functional.cross_entropy(logits, labels, reduction="none") * weights).sum()

    run = summing_gradients(layer, of_chunk) if len(hidden) > size else of_chunk
    *earlier, last = zip(*(tensor.split(size) for tensor in (hidden, targets.labels, targets.weights)), strict=True)
    return torch.stack([*(checkpoint(run, *chunk, use_reentrant=False) for chunk in earlier), run(*last)]).sum()


def bytes_of_sums(layer: nn.Module, vocabulary: int, labels: int, host_positions: int) -> int:
    """What the float32 sums over several chunks take, beyond the gradients of weights that are in 16 bits."""
    halves = [weight for weight in layer.parameters() if weight.requires_grad and weight.itemsize == 2]
    dtype = halves[0].dtype if halves and is_plain_linear(layer, layer.forward) else torch.float32
    if not halves or labels <= _chunk_size(labels, host_positions, vocabulary, dtype):
        return 0
    return 4 * sum(int(getattr(weight, "ds_numel", weight.numel())) for weight in halves)


def finish_logits(logits: Tensor, support: ModelSupport) -> Tensor:
    if support.logit_scale != 1:
        logits = logits * support.logit_scale
    return torch.tanh(logits / support.logit_cap) * support.logit_cap if support.logit_cap else logits


def _chunk_size(labels: int, host_positions: int, vocabulary: int, dtype: torch.dtype) -> int:
    """The chunks are about equal."""
    least, most = CHUNK_BYTES
    room = min(max(host_positions * vocabulary * torch.float32.itemsize, least), most)
    chunks = -(-labels // round_up(-(-room // (vocabulary * dtype.itemsize)), _CHUNK_MULTIPLE))
    return round_up(-(-labels // chunks), _CHUNK_MULTIPLE)


class _LinearLoss(torch.autograd.Function):
    """Computes each chunk's gradients while its logits exist. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        support: ModelSupport,
        trains: bool,
    ) -> Tensor:
        needed = [trains and is_needed for is_needed in ctx.needs_input_grad[:3]]
        dtype, weights = compute_dtype(weight), targets.weights[:, None]
        matrix, size, losses = (
            weight.to(dtype),
            _chunk_size(len(targets.labels), targets.host_positions, len(weight), dtype),
            [],
        )
        summed = torch.promote_types(dtype, torch.float32) if len(hidden) > size else dtype
        to_hidden, to_weight, to_bias = (
            torch.empty_like(tensor, dtype=kind) if wanted and tensor is not None else None
            for tensor, kind, wanted in zip((hidden, weight, bias), (dtype, summed, summed), needed, strict=True)
        )
        # The labels' weights go onto the narrow side of each product, which spares a sweep over the logits.
        unit = weights.sum().clamp_min(1e-20) / _SUM_SCALE
        largest = torch.linalg.vector_norm(hidden.detach(), torch.inf, dim=0).float().clamp_min(1e-10)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), size):
                part, is_first = slice(start, start + size), start == 0
                logits = nn.functional.linear(hidden[part].to(dtype), matrix, bias if bias is None else bias.to(dtype))
                losses += _losses(logits, targets.labels[part, None].clamp_min(0), support, any(needed))
                slope, shares = logits, weights[part] / unit
                if to_hidden is not None:
                    torch.mm(slope, matrix, out=to_hidden[part])
                if to_weight is not None:
                    _add_product(to_weight, slope.T, (hidden[part] / largest * shares).to(dtype), is_first)
                if to_bias is not None:
                    _add_product(to_bias[:, None], slope.T, shares.to(dtype), is_first)
                del logits, slope
        ctx.gradients, ctx.factor = (to_hidden, to_weight, to_bias), support.logit_scale / _SLOPE_SCALE
        ctx.scales = weights, unit * largest, unit
        ctx.dtypes = hidden.dtype, weight.dtype, weight.dtype if bias is None else bias.dtype
        return (torch.cat(losses) * weights).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(gradient: Tensor, own: Tensor, dtype: torch.dtype) -> Tensor:
            result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            return torch.mul(gradient, (own * scale * ctx.factor).expand(gradient.shape), out=result)

        found, ctx.gradients = zip(ctx.gradients, ctx.scales, ctx.dtypes, strict=True), None
        return *(None if parts[0] is None else scaled(*parts) for parts in found), None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """The first product is written over `total`. In 16 bits, a sum over the chunks would be rounded once for each."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
        return
    words = max(PRODUCT_BYTES // (total.shape[1] * left.itemsize), 1)
    for part, factor in zip(total.split(words), left.split(words), strict=True):
        (part.copy_ if is_first else part.add_)(factor @ right)


def _losses(logits: Tensor, labels: Tensor, support: ModelSupport, trains: bool) -> list[Tensor]:
    """Of each position. If it `trains`, `_SLOPE_SCALE` times their derivative is written over `logits`."""
    losses, size = [], max(SOFTMAX_BYTES // (logits.shape[1] * torch.float32.itemsize), 1)
    for part, own in zip(logits.split(size), labels.split(size), strict=True):
        finished = finish_logits(part, support)
        log_chances = torch.log_softmax(finished, -1, dtype=torch.float32)
        losses.append(-log_chances.gather(1, own))
        if trains:
            slope = log_chances.exp_().scatter_add_(1, own, torch.full_like(losses[-1], -1))
            if support.logit_cap:
                slope.addcmul_(slope * finished, finished, value=-(support.logit_cap**-2))
            torch.mul(slope, _SLOPE_SCALE, out=part)
            del slope
        del finished, log_chances
    return losses
