"""Describes what programs and configs can depend on. surface.json holds this description of commit c4b5e7c."""

import dataclasses
import inspect

import smartpad_axolotl
import smartpad_llamafactory
import smartpad_plugin
from smartpad_plugin import hookspecs
from smartpad_plugin.cli.main import main
from smartpad_plugin.trial import driver


def describe():
    """Each entry is a list, which a later release may only extend."""
    homes = {name: getattr(smartpad_plugin, name) for name in smartpad_plugin.__all__ if name != "hookimpl"}
    homes |= {f"driver.{name}": getattr(driver, name) for name in ("Driver", "Tokenised", "driver_for", "without_keys")}
    homes |= {name: hook for name, hook in vars(hookspecs).items() if name.startswith("smartpad_")}
    found = {"ordered": {}, "unordered": {}}
    for name, value in homes.items():
        _describe(name, value, found)
    found["unordered"] |= {
        "names": sorted(smartpad_plugin.__all__),
        "adapters": [*smartpad_axolotl.__all__, *smartpad_llamafactory.__all__],
        "settings": [f"{key}={value!r}" for key, value in smartpad_plugin.Settings().model_dump().items()],
    }
    for name, command in main.commands.items():
        found["unordered"][f"smartpad {name}"] = [flag for each in command.params for flag in each.opts]
    return found


def _describe(name, value, found):
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        found["ordered"][name] = [_parameter(each) for each in inspect.signature(value).parameters.values()]
    if inspect.isclass(value):
        members = {key: each for key, each in vars(value).items() if inspect.isfunction(each) or type(each) is property}
        members = {key: each for key, each in members.items() if not key.startswith(("_", "model_"))}
        found["unordered"][name] = sorted(members)
        if name == "SmartPadCollator":
            members["__init__"] = value.__init__
        for key, member in members.items():
            _describe(f"{name}.{key}", member, found)


def _parameter(parameter):
    return str(parameter.replace(annotation=parameter.empty))
