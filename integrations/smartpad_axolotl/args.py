"""Declares smartpad's keys to Axolotl, which drops any that are undeclared."""

from typing import Any

from pydantic import BaseModel

# The host's own `pad_to_multiple_of` takes only integers and forgets the difference between null and absent.
# The user's value travels under this key instead, also to Ray's workers.
CARRIED_MULTIPLE = "smartpad_pad_to_multiple_of"


class SmartPadArgs(BaseModel):
    smartpad: Any = None
    smartpad_pad_to_multiple_of: int | str | None = None
