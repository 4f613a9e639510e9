"""Builds plugin managers. Each run has its own; none is shared by the process."""

from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

import pluggy

from . import hookspecs
from .errors import PluginError

_BUILT_IN = (
    "smartpad_plugin.planning.rules.heads",
    "smartpad_plugin.planning.rules.tensor_cores",
    "smartpad_plugin.planning.rules.fp8",
    "smartpad_plugin.planning.rules.tiles",
    "smartpad_plugin.planning.rules.parallelism",
    "smartpad_plugin.planning.rules.degrees",
    "smartpad_plugin.data.collation.hooks",
    "smartpad_plugin.families.decoders",
    "smartpad_plugin.verify.loss",
    "smartpad_plugin.report.file",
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


def each_plugin(manager: pluggy.PluginManager, hook: str) -> Iterator[tuple[str | None, pluggy.HookCaller]]:
    """One plugin at a time, with its name, so that an error can name the one at fault."""
    plugins = [impl.plugin for impl in getattr(manager.hook, hook).get_hookimpls()]
    for plugin in plugins:
        yield manager.get_name(plugin), manager.subset_hook_caller(hook, [p for p in plugins if p is not plugin])
