"""Any model that no other family claims. Gemma and its like name their soft cap in one way."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ModelSupport


@hookimpl(trylast=True)
def smartpad_model_support(model: Any) -> ModelSupport:
    config = model.config.get_text_config()
    return ModelSupport(logit_cap=getattr(config, "final_logit_softcapping", None))
