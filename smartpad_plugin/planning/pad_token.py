"""Chooses the pad token."""

from collections.abc import Callable

from ..errors import ConfigError

_KEY = "`smartpad.pad_token`"
_REMEDY = f"Set {_KEY} to a token of the vocabulary that the data never uses."


def choose_pad_token(
    wanted: str, pad: str | None, eos: str | None, unk: str | None, is_usable: Callable[[str], bool]
) -> tuple[str, str]:
    """Return the token and a line that explains it. `is_usable` tells whether the model has an embedding for one."""
    if wanted != "auto":
        token = {"eos": eos, "unk": unk}.get(wanted, wanted)
        if token is None:
            raise ConfigError(f"{_KEY} is {wanted}, but the tokenizer has no {wanted.upper()} token. {_REMEDY}")
        if not is_usable(token):
            raise ConfigError(
                f"{_KEY} cannot be {token!r}: the model has no embedding for it, and smartpad never grows a "
                "vocabulary. Accepted: auto, eos, unk, or a token of the vocabulary."
            )
        return token, f"pad token: {token!r}, as set" + (", which is also EOS" if token == eos else "")
    if pad is not None and is_usable(pad):
        return pad, f"pad token: {pad!r}, " + ("which is also EOS" if pad == eos else "the tokenizer's own")
    lack = "the tokenizer has no pad token" if pad is None else f"the model cannot embed {pad!r}"
    for name, token in (("EOS", eos), ("UNK", unk)):
        if token is not None and is_usable(token):
            return token, f"pad token: {token!r}, which is {name}, because {lack}"
    raise ConfigError(f"{lack}, and there is neither an EOS nor an UNK token to take its place. {_REMEDY}")
