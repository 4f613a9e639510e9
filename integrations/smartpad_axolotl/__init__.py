"""smartpad's adapter for Axolotl. Enable it with `plugins: [smartpad_axolotl.SmartPadPlugin]`."""

from typing import TYPE_CHECKING, Any

from smartpad_plugin.config.mistakes import nearest

from .keys import misspelled_plugin

if TYPE_CHECKING:
    from .plugin import SmartPadPlugin

__all__ = ["SmartPadPlugin"]


def __getattr__(name: str) -> Any:
    # The plugin imports Axolotl, which `smartpad plan` has to do without.
    if name != "SmartPadPlugin":
        if nearest(name, __all__):
            raise misspelled_plugin(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .plugin import SmartPadPlugin

    return SmartPadPlugin
