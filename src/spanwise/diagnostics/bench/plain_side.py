"""The reference for logits where stock's won't do: Spanwise's loader, with no fast path and no engine."""

from contextlib import nullcontext
from dataclasses import replace

from spanwise.diagnostics.bench.job import Answer, Job, Meter, Send, Stage
from spanwise.diagnostics.bench.logits import compare
from spanwise.diagnostics.bench.report import Placement
from spanwise.patches import quiet_libraries
from spanwise.runtime.loader import Loader


def run(send: Send, meter: Meter | None, job: Job, engine: Placement, *answers: list[Answer]) -> None:
    """Sends a `Comparison` for each list of answers."""
    send(Stage("loading", loads=True))
    options = replace(job.options, enforce_eager=True, dtype=engine.dtype, links="host", kv_cache=None)
    with nullcontext() if job.debug else quiet_libraries.held():
        loader = Loader.prepare(job.model, options)
        loader.check()
        model = loader.load()
    for each in answers:
        send(Stage("comparing logits"))
        send(compare(model, "plain", each, engine, job.options.kv_cache))
