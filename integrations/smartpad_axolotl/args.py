"""Declares smartpad's keys to Axolotl, which drops any that are undeclared."""

from typing import Any

from pydantic import BaseModel

# The host's own `pad_to_multiple_of` takes only integers and forgets the difference between null and absent.
# The user's value travels under this key instead, also to Ray's workers.
CARRIED_MULTIPLE = "smartpad_pad_to_multiple_of"
# Marks a `pad_to_sequence_len: false` that is smartpad's, and not the user's.
CARRIED_PADDING = "smartpad_unpadded"
CARRIED = (CARRIED_MULTIPLE, CARRIED_PADDING)


class SmartPadArgs(BaseModel):
    smartpad: Any = None
    smartpad_pad_to_multiple_of: int | str | None = None
    smartpad_unpadded: bool | None = None
