"""The reference for logits where stock's won't do: Spanwise's loader, with no fast path and no engine."""

from dataclasses import replace

from spanwise.diagnostics.bench.job import Answer, Job, Meter, Send, Stage
from spanwise.diagnostics.bench.logits import compare
from spanwise.diagnostics.bench.report import Placement
from spanwise.runtime.loader import Loader


def run(send: Send, meter: Meter | None, job: Job, engine: Placement, answers: list[Answer]) -> None:
    send(Stage("loading", loads=True))
    options = replace(job.options, enforce_eager=True, dtype=engine.dtype, links="host", kv_cache=None)
    loader = Loader.prepare(job.model, options)
    loader.check()
    model = loader.load()
    send(Stage("comparing logits"))
    send(compare(model, "plain", answers, engine, job.options.kv_cache))
