"""The flags and the engine settings of `serve` and `batch`, which answer many requests at once."""

from dataclasses import replace
from typing import Annotated

from spanwise.cli.command import Flags, flag
from spanwise.cli.option_flags import load_flags
from spanwise.config import LoadOptions
from spanwise.engine.config import BATCHING_IMAGES, ENGINE_OPTIONS, EngineConfig, Template

_HANG_TIMEOUT, _STAGES = ENGINE_OPTIONS["hang_timeout"], ENGINE_OPTIONS["stages"]

HangTimeout = Annotated[float, flag("Engine", f"{_HANG_TIMEOUT.help} Default: 300.", metavar=_HANG_TIMEOUT.metavar)]
Stages = Annotated[int | None, flag("Engine", _STAGES.help, metavar=_STAGES.metavar)]
ServingFlags = Annotated[LoadOptions, Flags(load_flags(images=BATCHING_IMAGES))]


def batching_config(
    model: str, options: LoadOptions, template: Template | None, hang_timeout: float, stages: int | None, debug: bool
) -> EngineConfig:
    replace(_HANG_TIMEOUT, name=_HANG_TIMEOUT.flag).check(hang_timeout)
    config = EngineConfig.for_batching(model, options, template)
    return with_stages(replace(config, hang_timeout=hang_timeout, debug=debug), stages)


def with_stages(config: EngineConfig, stages: int | None) -> EngineConfig:
    """`--stages 1` asks for a layout as any other count does, so that a tuned one doesn't apply."""
    if stages is None:
        return config
    replace(_STAGES, name=_STAGES.flag).check(stages)
    ranks = config.options.shard_count if stages == 1 else config.options.tensor_parallel
    return replace(config, options=replace(config.options, tensor_parallel=ranks), stages=stages)
