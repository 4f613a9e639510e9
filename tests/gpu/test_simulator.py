"""The simulated GPU itself: it refuses what a real one would, computes what the CPU does, and keeps account."""

from functools import partial

import psutil
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from harness.compare import assert_close_in_bf16, assert_same_training
from harness.gpu import clock, runtime, syncs
from harness.gpu.clock import modelling
from harness.gpu.memory import with_capacity
from harness.models import build_model

pytestmark = pytest.mark.simulated

MB = 1 << 20
ones = partial(torch.ones, device="cuda")
empty = partial(torch.empty, device="cuda", dtype=torch.bfloat16)


def flash(dtype=torch.bfloat16, bounds=(0, 5, 12), longest=7, kind=torch.int32, device="cuda", size=16, **options):
    states, bounds = ones(bounds[-1], 2, size, dtype=dtype), torch.tensor(bounds, dtype=kind, device=device)
    given = (states, states, states, bounds, bounds, longest, longest, 0.0, True, False)
    return torch.ops.aten._flash_attention_forward(*given, **options)[0]


def only_flash(dtype=torch.float16):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(*[ones(1, 2, 8, 16, dtype=dtype)] * 3)


def on_a_t4(action):
    with runtime.device(capability=75):
        action()


FAULTS = {
    "a sum across devices": (lambda: ones(3) + torch.ones(3), "same device"),
    "a product across devices": (lambda: ones(3, 3) @ torch.ones(3, 3), "same device"),
    "a convolution across devices": (lambda: torch.conv1d(ones(1, 2, 9), torch.ones(2, 2, 3)), "same"),
    "a mask across devices": (lambda: ones(3).masked_select(torch.ones(3, dtype=torch.bool)), "same device"),
    "an index on the GPU": (lambda: torch.ones(3)[ones(1, dtype=torch.long)], "indices should be"),
    "NumPy": (lambda: ones(3).numpy(), "cuda:0"),
    "a product of two types": (lambda: ones(3, 3) @ ones(3, 3, dtype=torch.bfloat16), "dtype"),
    "a product of integers": (lambda: ones(3, 3, dtype=torch.long) @ ones(3, 3, dtype=torch.long), "not implemented"),
    "an id beyond the embedding": (lambda: torch.embedding(ones(3, 3), 9 * ones(1, dtype=torch.long)), "range"),
    "FlashAttention in float32": (partial(flash, torch.float32), "fp16 and bf16"),
    "bounds in 64 bits": (partial(flash, kind=torch.long), "int32"),
    "bounds on the CPU": (partial(flash, device="cpu"), "cpu|CUDA"),
    "a sequence beyond the longest": (partial(flash, longest=6), "read beyond"),
    "a head that is too wide": (partial(flash, size=264), "256"),
    "FlashAttention on a T4": (partial(on_a_t4, flash), "Ampere"),
    "SDPA's flash kernel on a T4": (partial(on_a_t4, only_flash), "No available kernel"),
    "more than the capacity": (lambda: empty(runtime.state().capacity), "CUDA out of memory"),
    "a second device": (lambda: torch.ones(1, device="cuda:1"), "invalid device"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_planted_fault_raises(name):
    fault, message = FAULTS[name]
    with pytest.raises((RuntimeError, TypeError, IndexError), match=message):
        fault()
    assert flash().eq(1).all()
    assert only_flash().eq(1).all()


def test_memory_that_nobody_has_written_reads_as_nan():
    with with_capacity(1e9):
        assert empty(50 * MB).isnan().all()


MODELS = {
    "llama": build_model,
    "a window": partial(build_model, "mistral", sliding_window=9, head_dim=8),
    "experts": partial(build_model, "mixtral", num_local_experts=4, head_dim=8),
    "a convolution": partial(build_model, "lfm2", layer_types=["conv", "full_attention"], num_attention_heads=4),
}


@pytest.mark.parametrize(("name", "bf16"), [*((name, False) for name in MODELS), ("a window", True)])
def test_a_stock_trainer_matches_the_cpu(trainer, name, bf16):
    options = {"gradient_checkpointing": True, "max_steps": 2, "gradient_accumulation_steps": 2, "bf16": bf16}
    on_cpu = trainer(MODELS[name](), use_cpu=True, **options)
    on_cpu.trainer.train()
    on_gpu = trainer(MODELS[name](), **options)
    on_gpu.trainer.train()
    assert on_gpu.weights.is_cuda
    (assert_close_in_bf16 if bf16 else assert_same_training)(on_gpu, on_cpu)


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, "flash"), (torch.float32, "efficient")])
def test_sdpa_chooses_cudas_kernels_and_they_give_the_cpus_gradients(dtype, kernel):
    states = [torch.randn(2, 4, 19, 16, generator=torch.Generator().manual_seed(seed)).to(dtype) for seed in range(3)]

    def gradients(given):
        given = [each.requires_grad_() for each in given]
        return torch.autograd.grad(sdpa(*given, is_causal=True).float().square().sum(), given)

    with modelling() as seen:
        found = [each.float().cpu() for each in gradients([each.cuda() for each in states])]
    assert seen.kernel_seconds[f"_{kernel}_attention_backward"]
    for ours, expected in zip(found, gradients([each.float() for each in states]), strict=True):
        assert (ours - expected).norm() < (1e-2 if dtype == torch.bfloat16 else 1e-5) * expected.norm()


def test_restoring_the_generator_replays_dropout():
    state = torch.cuda.get_rng_state()
    first, second = (torch.dropout(ones(99), 0.5, True) for _ in range(2))
    torch.cuda.set_rng_state(state)
    assert torch.dropout(ones(99), 0.5, True).equal(first)
    assert not first.equal(second)


@pytest.mark.parametrize(
    ("action", "count"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda _: torch.ones(3).cuda(), 1),
        (lambda _: torch.ones(3).cuda(non_blocking=True), 0),
        (lambda _: torch.ones(99_999).cuda(non_blocking=True), 1),
        (lambda _: torch.ones(99_999).pin_memory().cuda(non_blocking=True), 0),
        (lambda x: x.where(x > 0, 0) @ x, 0),
    ],
)
def test_syncs_are_counted(action, count):
    values = ones(3)
    with syncs.counting() as counted:
        action(values)
    assert counted.total() == count


def test_the_allocators_retry_waits_for_the_device():
    with with_capacity(runtime.state().used + 1000 * MB, without_values=True) as state, modelling() as seen:
        before = state.used
        empty(200 * MB).zero_()
        busy_until = seen.now()
        assert state.host_time < busy_until
        with syncs.counting() as counted:
            empty(400 * MB)
        assert (counted["cudaFree"], torch.cuda.memory_stats()["num_alloc_retries"]) == (1, 1)
        assert state.host_time >= busy_until
        assert state.most_used - before == 800 * MB


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_copy_overlaps_with_the_kernels_of_another_stream(own_stream):
    with with_capacity(8e9, without_values=True), modelling() as seen:
        square, start = empty(16_384, 16_384), seen.now()
        target = torch.empty(square.shape, dtype=square.dtype, pin_memory=True)
        square @ square
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            target.copy_(square, non_blocking=True)
            copied = torch.cuda.current_stream().record_event()
        assert not copied.query()
        seconds = 2 * 16_384**3 / clock.PRODUCT_FLOPS[2], square.nbytes / clock.PINNED_RATE
        assert seen.now() - start == pytest.approx((max if own_stream else sum)(seconds), rel=0.01)
        torch.cuda.current_stream().wait_event(copied)
        square @ square
        assert seen.now() - start == pytest.approx((max if own_stream else sum)(seconds) + seconds[0], rel=0.01)


def test_the_host_has_a_stated_amount_of_ram():
    with with_capacity(1e9), runtime.device(host_ram=1000 * MB), modelling():
        before, held = psutil.virtual_memory(), torch.empty(300 * MB, dtype=torch.uint8, pin_memory=True)
        assert before.total == 1000 * MB
        assert before.available - psutil.virtual_memory().available == 512 * MB > held.nbytes
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty(300 * MB, dtype=torch.uint8, pin_memory=True)


def convolve(groups):
    weight = empty(512, 512 // groups, 4).requires_grad_()
    torch.conv1d(empty(2, 512, 1003).requires_grad_(), weight, groups=groups).backward(empty(2, 512, 1000))


def multiply_in_groups():
    ends = torch.tensor([96, 96, 400, 1024], dtype=torch.int32).cuda()
    weights = empty(4, 512, 256).requires_grad_()
    torch._grouped_mm(empty(1024, 256).requires_grad_(), weights.mT, ends).backward(empty(1024, 512))


@pytest.mark.parametrize(
    ("action", "multiplications"),
    [
        (partial(convolve, 1), 3 * 2 * 1000 * 512 * 512 * 4),
        (partial(convolve, 512), 3 * 2 * 1000 * 512 * 4),
        (multiply_in_groups, 3 * 1024 * 256 * 512),
    ],
)
def test_the_arithmetic_of_convolutions_and_grouped_products_is_counted(action, multiplications):
    with with_capacity(1e9, without_values=True), modelling() as seen:
        action()
    assert seen.product_seconds == pytest.approx(2 * multiplications / clock.PRODUCT_FLOPS[2])


@pytest.mark.parametrize("window", [None, 1500])
def test_attention_costs_the_pairs_that_see_each_other(window):
    lengths, reach = [1000, 7000], {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    with with_capacity(1e9, without_values=True), modelling() as seen:
        flash(bounds=(0, 1000, 8000), longest=7000, size=128, **reach)
    pairs = sum(min(token + 1, window or length) for length in lengths for token in range(length))
    assert seen.kernel_seconds["_flash_attention_forward"] == pytest.approx(
        4 * pairs * 2 * 128 / clock.ATTENTION_FLOPS[2]
    )


def test_the_bytes_are_those_that_an_operator_touches():
    weight, states, ids = empty(5000, 100).float(), empty(10, 100), torch.arange(10).cuda()
    with modelling() as product:
        states.float() @ weight.T
    with modelling() as lookup:
        torch.nn.functional.embedding(ids, weight)
    assert (product.operators, product.moved_bytes) == (2, 1000 * (2 + 4) + 4 * (1000 + 500_000 + 50_000))
    assert (lookup.operators, lookup.moved_bytes) == (1, 80 + 2 * 4000)


@pytest.mark.parametrize(("options", "sweeps"), [({"fused": True}, 7), ({"foreach": True}, 21)])
def test_an_optimizers_writes_are_counted(options, sweeps):
    weight = ones(1 << 20, requires_grad=True)
    weight.grad, optimizer = ones(1 << 20), torch.optim.AdamW([weight], **options)
    optimizer.step()
    with modelling() as seen:
        optimizer.step()
    assert seen.moved_bytes == pytest.approx(sweeps * weight.nbytes, rel=1e-3)


def test_trls_kernel_has_a_stand_in_with_its_values():
    from trl.trainer.utils import selective_log_softmax

    logits, index = torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(0)), torch.arange(10).view(2, 5)

    def with_gradient(device):
        given = logits.to(device, copy=True).requires_grad_()
        found = selective_log_softmax(given, index.to(device))
        return found.cpu(), torch.autograd.grad(found.square().sum(), given)[0].cpu()

    torch.testing.assert_close(with_gradient("cuda"), with_gradient("cpu"))
