"""Builds plugin managers. Each run has its own; none is shared by the process."""

from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

import pluggy

from . import hookspecs
from .errors import PluginError

_RULES = [f"planning.rules.{name}" for name in ("alignment", "fp8", "tiles", "parallelism", "degrees")]
_BUILT_IN = (*_RULES, "data.collation.hooks", "families.decoders", "inspection.loss", "report.file")


def create_manager() -> pluggy.PluginManager:
    """Return a manager with the built-in plugins and those of the `smartpad` entry-point group."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    for name in _BUILT_IN:
        manager.register(import_module(f".{name}", __package__))
    # Sorted, because the order on disk can differ between the machines of one run.
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        try:
            plugin = entry.load()
            if not manager.is_registered(plugin):
                manager.register(plugin, entry.name)
                manager.check_pending()
        except Exception as error:
            problem = f"the plugin {entry.name!r} ({entry.value}) failed to load: {error}"
            raise PluginError(f"{problem}. Fix or uninstall it.") from error
    return manager


def each_plugin(manager: pluggy.PluginManager, hook: str) -> Iterator[tuple[str | None, pluggy.HookCaller]]:
    """One plugin at a time, with its name, so that an error can name the one at fault."""
    plugins = [impl.plugin for impl in getattr(manager.hook, hook).get_hookimpls()]
    for plugin in plugins:
        yield manager.get_name(plugin), manager.subset_hook_caller(hook, [p for p in plugins if p is not plugin])
