"""Settles a model's task, before the rest of its files are read."""

from dataclasses import replace

from spanwise.checkpoint.gguf.contents import Contents
from spanwise.checkpoint.gguf.naming import locate_place
from spanwise.config import LoadOptions
from spanwise.findings import refusal
from spanwise.utils.tasks import default_task

_KINDS = {"embed": "an embedding model", "rerank": "a reranker"}


def with_task(name: str, options: LoadOptions) -> LoadOptions:
    """The options with the task that the model's files call for, unless one was asked for."""
    if options.task:
        return options
    source, filename, tag = locate_place(name, options)
    is_gguf = filename or tag or Contents(source).are_the_weights
    return replace(options, task="generate" if is_gguf else default_task(source.json))


def require_generation(name: str, options: LoadOptions, why: str = "writes no text") -> None:
    """Refuse an embedding model or a reranker. `why` says what about it stands in the way."""
    if kind := _KINDS.get(with_task(name, options).task or ""):
        task = f" --task {options.task}" if options.task else ""
        raise refusal("model-unsupported", f"{name} is {kind}, which {why}.", f"spanwise serve {name}{task}")
