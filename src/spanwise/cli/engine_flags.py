"""The flags and the engine settings of `serve` and `batch`, which answer many requests at once."""

from typing import Annotated

from spanwise.cli.command import Flags, flag
from spanwise.cli.option_flags import load_flags
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.templates import Template
from spanwise.findings import refusal

HangTimeout = Annotated[
    float, flag("Engine", "Replace a worker whose step takes longer. Default: 300.", metavar="SECONDS")
]
ServingFlags = Annotated[LoadOptions, Flags(load_flags(images=4))]

_KV_CACHE_CONTEXTS = 16


def batching_config(
    model: str, options: LoadOptions, template: Template | None, hang_timeout: float, debug: bool
) -> EngineConfig:
    if not hang_timeout >= 2:
        raise refusal("usage", f"--hang-timeout must be at least 2 seconds, not {hang_timeout:g}.")
    contexts = max(_KV_CACHE_CONTEXTS, options.batch)
    return EngineConfig(model, options, template, kv_cache_contexts=contexts, hang_timeout=hang_timeout, debug=debug)
