"""Builds plugin managers. Each run has its own; none is shared by the process."""

from importlib import import_module
from importlib.metadata import entry_points

import pluggy

from . import hookspecs
from .errors import PluginError

_BUILT_IN = (
    "smartpad_plugin.rules.heads",
    "smartpad_plugin.rules.tensor_cores",
    "smartpad_plugin.rules.fp8",
    "smartpad_plugin.rules.parallelism",
    "smartpad_plugin.collation.hooks",
    "smartpad_plugin.exactness.loss",
)


def create_manager() -> pluggy.PluginManager:
    """Return a manager with the built-in plugins and those of the `smartpad` entry-point group."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    for name in _BUILT_IN:
        manager.register(import_module(name), name)
    # Sorted, because the order on disk can differ between the machines of one run.
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        try:
            plugin = entry.load()
            if not manager.is_registered(plugin):
                manager.register(plugin, entry.name)
                manager.check_pending()
        except Exception as error:
            raise PluginError(
                f"the plugin {entry.name!r} ({entry.value}) failed to load: {error}. Mend or uninstall it."
            ) from error
    return manager
