"""Describes what the user docs let programs and configs depend on. surface.json holds this for commit 6097069."""

import inspect

import smartpad_axolotl
import smartpad_llamafactory
import smartpad_plugin
from smartpad_plugin import hookspecs
from smartpad_plugin.cli.main import main
from smartpad_plugin.trial.driver import Driver

# The docs show how to call these. Of some, they show only the first arguments.
CALLED = dict.fromkeys(("attach", "pad_sequences", "create_padding_mask", "create_position_ids", "padding_ratio"))
CALLED |= dict.fromkeys(("length_sorted_batches", "pack", "ensure_pad_token", "Constraint", "Loss", "ModelSupport"))
CALLED |= {"make_plan": 2, "Medium": 5, "SmartPadCollator": 3}
PLAN = ("pad_to_multiple_of", "batching", "pad_token", "reasons", "warnings", "to_dict", "rounding")


def describe():
    """Each entry is a list, which a later release may only extend."""
    called = {name: _parameters(getattr(smartpad_plugin, name))[:shown] for name, shown in CALLED.items()}
    called |= {name: _parameters(hook) for name, hook in vars(hookspecs).items() if name.startswith("smartpad_")}
    called |= {f"Driver.{name}": _parameters(method) for name, method in vars(Driver).items() if name[0] != "_"}
    plan, facts = smartpad_plugin.Plan(), smartpad_plugin.RunFacts()
    named = {
        "names": sorted(smartpad_plugin.__all__),
        "adapters": [*smartpad_axolotl.__all__, *smartpad_llamafactory.__all__],
        "settings": [f"{key}={value!r}" for key, value in smartpad_plugin.Settings().model_dump().items()],
        "Plan": [name for name in PLAN if hasattr(plan, name)],
        "Plan.rounding": [name for name in ["length"] if hasattr(plan.rounding, name)],
        "RunFacts": [name for name in ["training"] if hasattr(facts, name)],
    }
    for name, command in main.commands.items():
        named[f"smartpad {name}"] = [flag for each in command.params for flag in each.opts]
    return {"ordered": called, "unordered": named}


def _parameters(function):
    def described(parameter):
        default = sorted(parameter.default) if isinstance(parameter.default, frozenset) else parameter.default
        return str(parameter.replace(annotation=parameter.empty, default=default))

    return [described(each) for each in inspect.signature(function).parameters.values()]
