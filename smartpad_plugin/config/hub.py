"""Finds one file of a model, in a local folder or on the Hub."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .files import expand_home

_TIMEOUT = 3
_TOO_MANY_REQUESTS = 429

# The endpoints that have failed to answer. smartpad can do without their files, so it waits for each only once.
_unreachable: set[str] = set()


@dataclass(frozen=True)
class Hub:
    """How the host reads its model from the Hub."""

    revision: str | None = None
    cache_dir: str | None = None
    download: bool = True
    token: str | None = field(default=None, repr=False)

    def file(self, model: str, name: str) -> Path:
        if local := _local(model):
            return local if local.is_file() else local / name

        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir}
        if isinstance(cached := try_to_load_from_cache(model, name, **where), str):
            return Path(cached)
        offline = not self.can_download(model, name)
        return Path(hf_hub_download(model, name, token=self.token, local_files_only=offline, **where))

    def can_download(self, model: str, name: str) -> bool:
        """Whether the Hub answers, be it with a refusal. A download would retry for 23 s or more if it does not."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if not self.download or _local(model) or constants.ENDPOINT in _unreachable:
            return False
        url = hf_hub_url(model, name, revision=self.revision)
        try:
            get_hf_file_metadata(url, token=self.token, timeout=_TIMEOUT)
        except Exception as error:  # The client's HTTP library, and so its errors, differ between its versions.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status is None or status >= 500 or status == _TOO_MANY_REQUESTS:
                _unreachable.add(constants.ENDPOINT)
                return False
        return True


def _local(model: str) -> Path | None:
    path = expand_home(model)
    return path if path.exists() or path.is_absolute() or model.startswith((".", "~")) or model.count("/") > 1 else None
