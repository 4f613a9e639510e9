"""What is checked once, when the model is ready to run and before its first batch."""

from collections.abc import Callable
from typing import Any

from ..verify.agreement import Agreement
from .attachment import Attachment
from .precision import fp8_warnings


class StartupChecks:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._agreement = Agreement()

    def publish_plan(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = original(*args, **kwargs)
        if not self._attachment.started:
            self._publish()
        return loader

    def _publish(self) -> None:
        self._agreement.publish(self._attachment.plan, self._attachment.run.settings)

    def check_once(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attachment = self._attachment
        if not attachment.started:
            attachment.started = True
            self._publish()
            self._agreement.check(attachment.trainer)
            for warning in fp8_warnings(attachment.trainer, attachment.facts.fp8):
                attachment.run.log.warning(warning)
        return original(*args, **kwargs)
