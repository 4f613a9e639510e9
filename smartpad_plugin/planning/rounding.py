"""Turns the longest sample of a batch into the batch's padded length."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from math import lcm

from ..errors import ConfigError

# A soft rule may add this share of a batch's positions.
_SOFT_SHARE = 0.04


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


@dataclass(frozen=True)
class Rounding:
    """Rounds to `multiple`, or only to `kernel_multiple` where that would pass a length limit.

    >>> rounding = Rounding(multiple=32, kernel_multiple=8, max_length=100)
    >>> rounding.length(33), rounding.length(96), rounding.length(97)
    (64, 96, 104)
    """

    multiple: int = 1
    kernel_multiple: int = 1
    """What kernels and ranks need or run best on, without conventions such as head alignment."""
    max_length: int | None = None
    learned_positions: int | None = None
    fixed: int | None = None
    """Every batch is this long, or a multiple of it where the host packs several rows into one."""
    buckets: tuple[int, ...] = ()
    """If there are any, the only lengths to use, in ascending order."""
    hard_multiple: int | None = None
    """What the run fails without. None for a multiple that is set by hand."""
    host_multiple: int = 1
    """What the host rounds to without smartpad."""

    @property
    def least_multiple(self) -> int:
        """The multiple that never gives way."""
        return self.hard_multiple or self.kernel_multiple

    def without_soft_rules(self) -> "Rounding":
        """All that a batch gets where padding may change the training. Buckets are the user's own choice."""
        if (hard := self.hard_multiple) is None or self.buckets:
            return self
        return replace(self, multiple=hard, kernel_multiple=hard, fixed=None)

    def holds(self, length: int) -> bool:
        """Whether `length` is one that this gives. Rounding it again may not keep one that gave way at a limit."""
        at_limit = self.max_length is not None and length == round_up(self.max_length, self.kernel_multiple)
        return (at_limit and not self.fixed) or self.length(length) == length

    def flat_length(self, tokens: int, cap: int) -> int:
        """The length of a flattened row. Where the host's rows gave way at the limit (`cap` positions), it does too."""
        padded = round_up(tokens, self.multiple)
        return padded if padded <= cap else round_up(tokens, self.kernel_multiple)

    def batch_length(self, longest: int, is_full: bool, is_frugal: bool = True) -> int:
        """Soft rules give no mask to a batch that `is_full`, and add only a little to one that `is_frugal`.

        >>> rounding = Rounding(multiple=32, kernel_multiple=8, hard_multiple=1)
        >>> [rounding.batch_length(longest, is_full=False) for longest in (1001, 201, 33)]
        [1024, 208, 33]
        >>> rounding.batch_length(4093, is_full=True)
        4093
        """
        padded, required = self.length(longest), self.without_soft_rules()
        if required is self or self.fixed:
            return padded
        stock = min(round_up(longest, lcm(required.multiple, self.host_multiple)), padded)
        if is_full and stock == longest:
            return longest
        most = min((1 + _SOFT_SHARE) * stock, padded) if is_frugal else padded
        return next(width for width in (padded, round_up(stock, self.kernel_multiple), stock) if width <= most)

    def length(self, longest: int) -> int:
        if self.buckets and longest <= self.buckets[-1]:
            return self.buckets[bisect_left(self.buckets, longest)]
        if self.fixed:
            return round_up(longest, self.fixed)
        padded = round_up(longest, self.multiple)
        if any(limit and longest <= limit < padded for limit in (self.max_length, self.learned_positions)):
            padded = round_up(longest, self.kernel_multiple)
        if self.learned_positions and longest <= self.learned_positions < padded:
            padded = round_up(longest, self.least_multiple)
        if self.learned_positions and longest <= self.learned_positions < padded:
            fits = self.learned_positions // self.least_multiple * self.least_multiple
            remedy = f"Cut samples to {fits} tokens (`cutoff_len` or `sequence_len`), or set" if fits else "Set"
            raise ConfigError(
                f"a sample of {longest} tokens pads to {padded}, a multiple of {self.least_multiple}, but the model "
                f"has only {self.learned_positions} learned positions. {remedy} `pad_to_multiple_of` to a divisor "
                f"of {self.learned_positions}."
            )
        return padded
