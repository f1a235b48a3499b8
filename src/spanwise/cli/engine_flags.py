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
    return replace(config, hang_timeout=hang_timeout, stages=checked_stages(stages), debug=debug)


def checked_stages(stages: int | None) -> int:
    replace(_STAGES, name=_STAGES.flag).check(stages := 1 if stages is None else stages)
    return stages
