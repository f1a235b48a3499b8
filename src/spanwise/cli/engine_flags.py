"""The flags and the engine settings of `serve` and `batch`, which answer many requests at once."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from spanwise.cli.command import Flags, flag
from spanwise.cli.option_flags import load_flags
from spanwise.config import LoadOptions
from spanwise.engine.config import BATCHING_IMAGES, EngineConfig
from spanwise.engine.ranks import Rank
from spanwise.engine.templates import Template
from spanwise.findings import refusal

HangTimeout = Annotated[
    float, flag("Engine", "Replace a worker whose step takes longer. Default: 300.", metavar="SECONDS")
]
Stages = Annotated[
    int | None, flag("Engine", "Run the model as a pipeline of N processes, which work at once.", metavar="N")
]
ServingFlags = Annotated[LoadOptions, Flags(load_flags(images=BATCHING_IMAGES))]

_MAX_STAGES = 64


def batching_config(
    model: str, options: LoadOptions, template: Template | None, hang_timeout: float, debug: bool
) -> EngineConfig:
    if not hang_timeout >= 2:
        raise refusal("usage", f"--hang-timeout must be at least 2 seconds, not {hang_timeout:g}.")
    return replace(EngineConfig.for_batching(model, options, template), hang_timeout=hang_timeout, debug=debug)


def check_stages(stages: int | None, rank: Rank | None, folder: Path | None, options: LoadOptions) -> None:
    if stages is not None and not 1 <= stages <= _MAX_STAGES:
        raise refusal("usage", f"--stages must be from 1 to {_MAX_STAGES}, not {stages}.")
    if rank and stages not in (None, rank.count):
        message = f"torchrun has started {rank.count} ranks, which are the stages, but --stages is {stages}."
        raise refusal("usage", message, "leave --stages out")
    clashes = {
        "--models-dir": folder,
        "--offload": options.offload,
        "a --device-map other than cpu": options.device_map not in (None, "cpu"),
    }
    if (rank or (stages or 1) > 1) and (given := next((flag for flag, value in clashes.items() if value), None)):
        raise refusal("usage", f"a pipeline can't be run with {given}.")
