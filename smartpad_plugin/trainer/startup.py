"""What is checked once, when the model is ready to run and before its first batch."""

from typing import Any

from ..families.decoders import missing_kernels
from ..inspection.precision import fp8_layers, fp8_warnings
from ..patching import Method
from .agreement import Agreement
from .attachment import Attachment


class StartupChecks:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._agreement = Agreement()

    def publish_plan(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        if not self._attachment.started:
            self._publish()
        return loader

    def _publish(self) -> None:
        self._agreement.publish(self._attachment.configured, self._attachment.run.settings)

    def check_once(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        attachment = self._attachment
        if not attachment.started:
            attachment.started = True
            self._publish()
            self._agreement.check(attachment.trainer)
            self._tell_of_fp8()
            if attachment.trainer.args.device.type == "cuda" and (
                advice := missing_kernels(attachment.facts.model.text)
            ):
                attachment.run.log.warning(advice)
        return original(*args, **kwargs)

    def _tell_of_fp8(self) -> None:
        trainer, run = self._attachment.trainer, self._attachment.run
        if count := sum(1 for _ in fp8_layers(trainer.model)):
            run.log.info(f"{count} layers are FP8")
        facts = self._attachment.facts
        for warning in [run.fp8_warning] if run.fp8_warning else fp8_warnings(trainer, facts.fp8, facts.compiled):
            run.log.warning(warning)
