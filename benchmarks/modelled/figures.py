"""What one modelled run gives."""

from typing import NamedTuple


class Figures(NamedTuple):
    tokens_per_second: float
    product_share: float
    """Of the time, in matrix products."""
    step_seconds: float
    python_seconds: float
    """The CPU time of a step outside its operators. It is measured, and is no part of `step_seconds`."""
    peak_reserved: int
    least_free: int
    """Outside torch's allocator."""
    step_retries: int
    """How often the run ran out of memory, and went on."""
    allocator_retries: int
    """How often the allocator had to hand its cache back and try again."""
    step_flops: float
