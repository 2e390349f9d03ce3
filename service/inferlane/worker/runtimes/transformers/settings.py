"""The `inferlane.*` settings of a text model. The front end has checked their form."""

from typing import NamedTuple

from inferlane.worker.runtimes.base import Config, parameter


class Settings(NamedTuple):
    """An empty text or a 0 leaves the choice to the runtime."""

    task: str
    dtype: str
    trust_remote_code: bool
    max_batch_tokens: int
    kv_cache_bytes: int
    max_running_requests: int


def read_settings(config: Config) -> Settings:
    def text(name: str) -> str:
        return (parameter(config, f"inferlane.{name}") or "").lower()

    return Settings(
        text("task"),
        text("dtype"),
        text("trust_remote_code") in ("true", "1"),
        int(text("max_batch_tokens") or 0),
        int(text("kv_cache_bytes") or 0),
        int(text("max_running_requests") or 0),
    )
