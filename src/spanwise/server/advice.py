"""The adviser's child. It answers in plain data, and makes no CUDA context."""

from dataclasses import replace
from typing import Any

from spanwise.children import Channel
from spanwise.engine.prompts import Prompter
from spanwise.engine.templates import Template
from spanwise.findings import Finding, SpanwiseError, by_severity, findings_of
from spanwise.machine.gpus import describe_gpus
from spanwise.options import Options
from spanwise.planning.choice import reserve
from spanwise.quiet import quiet_libraries
from spanwise.runtime.loading import Loader

_SHOWN = ("index", "name", "capability", "total", "free", "has_kernels")


def serve(channel: Channel, debug: bool) -> None:
    with quiet_libraries(not debug):
        while True:
            question, *args = channel.receive()
            try:
                channel.send(_gpus() if question == "gpus" else _plan(*args))
            except Exception as error:
                channel.send(SpanwiseError(*findings_of(error)))


def _gpus() -> list[dict[str, Any]]:
    return [{name: getattr(gpu, name) for name in _SHOWN} | {"reserve": reserve(gpu)} for gpu in describe_gpus()]


def _plan(model: str, options: Options, template: Template | None) -> dict[str, Any]:
    """Whatever would stop a launch is an error here, though `spanwise plan` is content with a config alone."""
    loader = Loader.prepare(model, options)
    found: list[Finding] = []
    try:
        loader.check()
        if not Prompter.of(loader.checkpoint, template).chats:
            message = "this model has no chat template, so it can continue a text but not chat."
            found.append(Finding("chat-template", message, "set the one that it was trained with", "warning"))
    except SpanwiseError as error:
        found += error.findings
    others = [each for each in loader.plan.findings if each.cause not in {new.cause for new in found}]
    return replace(loader.plan, findings=by_severity([*found, *others])).as_dict()
