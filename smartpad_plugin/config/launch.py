"""What the launcher says about a run: accelerate's variables, an accelerate config, and a DeepSpeed file."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ..errors import ConfigError
from . import values
from .facts import Fp8, RunFacts, Sharding
from .files import expand_home, load_config
from .tuning import Tuning, Zero
from .values import Keys

Environment = Mapping[str, str]

RAY_WARNING = (
    "smartpad is not tested under Ray. Install it on every worker: each then logs `pad_to_multiple_of = ...`, and "
    "without that line the host pads by itself."
)

_BACKENDS = {"ao": "torchao", "te": "te", "msamp": "msamp"}
# In the order in which accelerate tries them.
_PACKAGES = {"torchao": "torchao", "te": "transformer_engine", "msamp": "msamp"}


def with_launch(facts: RunFacts, deepspeed: object, environment: Environment) -> RunFacts:
    """Fill in what the host's config leaves open. `deepspeed` is that config's file name or block, if any."""
    variables = Keys(environment)
    engine = _deepspeed_keys(deepspeed or environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
    msamp = Fp8("msamp", "delayed") if engine.block("msamp").flag("enabled") else None
    shardings = (facts.sharding, _sharding(variables), Sharding(ulysses=engine.count("sequence_parallel_size") or 1))
    megatron = "accelerate's Megatron-LM mode" if variables.flag("ACCELERATE_USE_MEGATRON_LM") else None
    tuning = _with_engine(facts.tuning, engine, variables, is_named=not values.is_null(deepspeed))
    return replace(
        facts,
        fp8=facts.fp8 or requested_fp8(environment) or msamp,
        sharding=next((sharding for sharding in shardings if sharding.shards > 1), facts.sharding),
        zero_3=tuning.zero.deepspeed and tuning.zero.stage == 3,
        tuning=tuning,
        world_size=variables.count("WORLD_SIZE"),
        unsupported=facts.unsupported or megatron,
    )


def _with_engine(tuning: Tuning, engine: Keys, variables: Keys, is_named: bool) -> Tuning:
    """With DeepSpeed, which the config may have named, or with an FSDP that the launcher sets up."""
    block = engine.block("zero_optimization")
    stage = values.whole_number(block.text("stage") or variables.text("ACCELERATE_DEEPSPEED_ZERO_STAGE"))
    if stage is not None:
        devices = [block.block(f"offload_{part}").text("device") for part in ("optimizer", "param")]
        devices += [variables.text(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")]
        uncounted = "DeepSpeed's offloading" if any(devices) else tuning.uncounted
        return replace(tuning, zero=Zero(stage, deepspeed=True), uncounted=uncounted)
    if is_named:
        return replace(tuning, uncounted="a `deepspeed` config whose ZeRO stage could not be read")
    if variables.flag("ACCELERATE_USE_FSDP"):
        uncounted = "FSDP's offloading" if variables.flag("FSDP_OFFLOAD_PARAMS") else tuning.uncounted
        return replace(tuning, zero=Zero(3), uncounted=uncounted)
    return tuning


def requested_fp8(environment: Environment) -> Fp8 | None:
    """The FP8 that accelerate would set up from its variables alone."""
    if values.word(environment.get("ACCELERATE_MIXED_PRECISION")) != "fp8":
        return None
    installed = next((backend for backend, package in _PACKAGES.items() if find_spec(package)), "torchao")
    return accelerate_recipe(named_backend(environment) or installed, environment)


def named_backend(environment: Environment) -> str | None:
    return _BACKENDS.get(Keys(environment).choice("ACCELERATE_FP8_BACKEND", ("no", *_BACKENDS)))


def accelerate_recipe(backend: str, environment: Environment) -> Fp8:
    if backend == "torchao":
        # Only some versions of accelerate pad the inner dimension. The live accelerator tells.
        return Fp8(backend, "tensorwise")
    mxfp8 = backend == "te" and Keys(environment).flag("ACCELERATE_FP8_USE_MXFP8_BLOCK_SCALING")
    return Fp8(backend, "mxfp8" if mxfp8 else "delayed")


def environment_of(accelerate_config: Mapping[str, Any]) -> dict[str, str]:
    """The variables that `accelerate launch` would set from this config, as far as they bear on the plan."""
    keys = Keys(accelerate_config)
    engine = keys.block("deepspeed_config")
    variables = {
        "ACCELERATE_MIXED_PRECISION": keys.text("mixed_precision"),
        "WORLD_SIZE": keys.count("num_processes"),
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": engine.text("deepspeed_config_file"),
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": engine.text("zero_stage"),
        "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": engine.text("offload_optimizer_device"),
        "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": engine.text("offload_param_device"),
        "ACCELERATE_USE_FSDP": values.word(keys.text("distributed_type")) == "fsdp",
        "FSDP_OFFLOAD_PARAMS": keys.block("fsdp_config").flag("fsdp_offload_params"),
        "ACCELERATE_USE_MEGATRON_LM": values.word(keys.text("distributed_type")) == "megatron_lm",
        "ACCELERATE_USE_PARALLELISM_CONFIG": keys.given("parallelism_config"),
    }
    fp8, parallelism = keys.block("fp8_config"), keys.block("parallelism_config")
    for name in ("backend", "use_mxfp8_block_scaling"):
        variables[f"ACCELERATE_FP8_{name.upper()}"] = fp8.text(name) or fp8.text(f"fp8_{name}")
    for name in ("parallelism_config_sp_size", "parallelism_config_cp_size"):
        variables[name.upper()] = parallelism.count(name)
    return {name: str(value) for name, value in variables.items() if value}


def _sharding(variables: Keys) -> Sharding:
    if not variables.flag("ACCELERATE_USE_PARALLELISM_CONFIG"):
        return Sharding()
    ulysses, ring = (variables.count(f"PARALLELISM_CONFIG_{kind}_SIZE") or 1 for kind in ("SP", "CP"))
    return Sharding(ulysses=ulysses, ring=ring)


def _deepspeed_keys(given: object) -> Keys:
    if isinstance(given, str) and not values.is_null(given):
        try:
            given = load_config(expand_home(given))
        except ConfigError:
            # It may be encoded JSON, or exist only where the run starts. The host reports a file that is wrong.
            given = None
    return Keys(given if isinstance(given, Mapping) else {}, "deepspeed.")
