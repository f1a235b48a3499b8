"""The child process behind `PlannerClient`. It answers in plain data, and makes no CUDA context."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from spanwise.checkpoint.tasks import with_task
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding, SpanwiseError, by_severity, findings_of
from spanwise.frontend.input_processor import InputProcessor
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.llm_engine import plan_engine
from spanwise.patches import quiet_libraries
from spanwise.planning.gpu_selection import reserve
from spanwise.planning.host import assumed_host_room
from spanwise.planning.plan import Place
from spanwise.planning.tensor_parallel import with_leeway
from spanwise.utils.memo import remembering
from spanwise.utils.scoped import scoped_value
from spanwise.utils.subprocesses import Channel

_SHOWN = ("index", "name", "capability", "total", "free", "has_kernels")


def main(channel: Channel, debug: bool) -> None:
    with nullcontext() if debug else quiet_libraries.held(), remembering():
        while True:
            query, *args = channel.receive()
            try:
                channel.send(_gpus() if query == "gpus" else _plan(*args))
            except Exception as error:
                channel.send(SpanwiseError(*findings_of(error)))


def _gpus() -> list[dict[str, Any]]:
    return [{name: getattr(gpu, name) for name in _SHOWN} | {"reserve": reserve(gpu)} for gpu in describe_gpus()]


def _plan(config: EngineConfig, room: Mapping[Place, int], with_remedies: bool) -> dict[str, Any]:
    """A plan as JSON, in which whatever would stop a launch is an error, such as missing weights or tokenizer."""
    machine, options = _within(room, with_task(config.model, config.options))
    with scoped_value(assumed_host_room, room["cpu"]):
        loader = plan_engine(config.model, options, config.stages, machine, with_remedies)
    plan = with_leeway(loader.plan)
    found: list[Finding] = []
    try:
        loader.check()
        if loader.checkpoint.pooling:
            loader.checkpoint.require_processor()
        elif not InputProcessor.of(loader.checkpoint, config.template).has_template:
            message = "this model has no chat template, so it can continue a text but not chat."
            found.append(Finding("chat-template", message, "set the one that it was trained with", "warning"))
    except SpanwiseError as error:
        found += error.findings
    others = [each for each in plan.findings if each.cause not in {new.cause for new in found}]
    return replace(plan, findings=by_severity([*found, *others])).as_dict()


def _within(room: Mapping[Place, int], options: LoadOptions) -> tuple[list[Gpu], LoadOptions]:
    """The GPUs as they will be, and the limits on them. Only one that is ruled out has the limit 0."""
    machine = []
    limits: dict[int | str, int | str] = {} if options.host_limit is None else {"cpu": options.host_limit}
    for gpu in describe_gpus():
        left, limit = room.get(gpu.index, 0), options.memory_limit(gpu.index)
        machine.append(replace(gpu, free=max(gpu.free, left + reserve(gpu)) if left else 0))
        left -= reserve(gpu, options) - reserve(gpu)  # NCCL's
        limits[gpu.index] = min(max(left, 1), sys.maxsize if limit is None else limit) if gpu.index in room else 0
    return machine, replace(options, max_memory=limits)
