"""Measures Spanwise's engine, and records answers whose logits the references can check. Runs in a child process."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spanwise.checkpoint.model import Checkpoint
from spanwise.checkpoint.processor import tokenizer_of
from spanwise.diagnostics.bench.answers import ALTERNATIVES, COMPARED_TOKENS, answer_of, greedy_request
from spanwise.diagnostics.bench.job import (
    CONCURRENCIES,
    Job,
    Meter,
    Send,
    Size,
    Stage,
    StockArguments,
    Workload,
)
from spanwise.diagnostics.bench.measure import measure
from spanwise.diagnostics.bench.occupancy import Occupancy
from spanwise.diagnostics.bench.prompts import prompt_maker
from spanwise.diagnostics.bench.report import Drafts, Estimate, Placement
from spanwise.diagnostics.bench.stand_ins import completed
from spanwise.diagnostics.doctor.software import survey
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Event, Failed, Finished, ModelInfo
from spanwise.engine.request import Request
from spanwise.findings import SpanwiseError
from spanwise.frontend.failures import failure_of
from spanwise.hardware.gpus import describe_gpus
from spanwise.llm_engine import LLMEngine
from spanwise.patches import quiet_libraries
from spanwise.planning.speed import SpeedModel
from spanwise.planning.work import Step
from spanwise.quantization.selection import quantization_of
from spanwise.runtime.generation_config import plain_decoding
from spanwise.runtime.loader import Loader
from spanwise.worker.request_state import RequestState


class _Engine(LLMEngine):
    """An engine whose answers are always as long as was asked."""

    drafts = Drafts()  # of all its answers

    def load(self) -> ModelInfo:
        info = super().load()
        self.tokenizer = tokenizer_of(self.loader.checkpoint.processor)
        return info

    def _settle_generation_config(self, model: Any) -> None:
        vars(model.generation_config).update(plain_decoding(model), eos_token_id=None)

    def answer(self, requests: list[Request]) -> list[tuple[RequestState, list[Event]]]:
        """Answer these at once. Returns each one's state and events."""
        self.core.executor = self.occupancy = Occupancy(self.worker, self.core.scheduler)
        events: list[list[Event]] = [[] for _ in requests]
        for request, log in zip(requests, events, strict=True):
            self.add_request(request, log.append)
        states = list(self.worker.requests.values())
        while self.busy:
            self.step()
        if failed := next((log[-1] for log in events if isinstance(log[-1], Failed)), None):
            raise SpanwiseError(*failed.findings)
        for counts in (log[-1].acceptance for log in events if isinstance(log[-1], Finished)):
            self.drafts = self.drafts.plus(counts.draft_tokens, counts.accepted_tokens)
        lengths = [request.sampling.max_new_tokens for request in requests]
        assert [each.num_generated for each in states] == lengths, "an answer ended early"
        return list(zip(states, events, strict=True))

    def _plan(self) -> Loader:
        self.loader = super()._plan()
        return self.loader


def run(send: Send, meter: Meter | None, job: Job, scratch: Path) -> None:
    with nullcontext() if job.debug else quiet_libraries.held(), torch.no_grad():
        try:
            send(survey(lambda seconds: None))
            send(job := completed(job, scratch, send))
            _load_and_measure(job, meter, send)
        except Exception as error:
            raise SpanwiseError(*failure_of(error, job.debug).findings) from error


def _load_and_measure(job: Job, meter: Meter | None, send: Send) -> None:
    send(Stage("loading", loads=True))
    engine = _Engine(replace(EngineConfig.for_batching(job.model, job.options, None), debug=job.debug), send)
    send(info := engine.load())
    gc.freeze()  # as the engine's worker does
    plan = engine.loader.plan
    devices = (f"cuda:{place}" if isinstance(place, int) else place for place in plan.device_map.values())
    send(Placement(plan.dtype, plan.quantization, tuple(sorted(set(devices)))))
    send(_stock_arguments(engine.loader.checkpoint))
    send(workload := job.workload.within(info.served_context))
    for estimate in _estimates(engine.loader, workload) if plan.speed else ():
        send(estimate)
    prompt_of = prompt_maker(engine.tokenizer)

    def prepare(sizes: Sequence[Size], logprobs: int | None = None) -> Callable[[], Any]:
        engine.core.scheduler.empty_cache()  # even one token found there would change the prefill's steps
        return partial(engine.answer, [greedy_request(prompt_of(prompt), new, logprobs) for prompt, new in sizes])

    measure(prepare, workload, meter, send, lambda: engine.occupancy.share)
    send(engine.drafts)
    send(Stage("recording logits"))
    for requests in CONCURRENCIES:
        sizes = workload.uniform(requests, min(workload.new_tokens, COMPARED_TOKENS))
        for sequence, events in prepare(sizes, ALTERNATIVES)():
            send(answer_of(sequence.tokens[: sequence.prompt.length], events))


def _estimates(loader: Loader, workload: Workload) -> Iterator[Estimate]:
    plan, machine, prompt, new = loader.plan, describe_gpus(), workload.prompt_tokens, workload.new_tokens
    model = SpeedModel(loader.needs, [machine[gpu.index] for gpu in plan.gpus], plan.context)
    for requests in CONCURRENCIES:
        first = model.prefill_seconds(plan.device_map, prompt, requests)
        step = model.seconds(plan.device_map, Step(requests, 1, prompt + new // 2))
        yield Estimate(requests, requests * new / (first + (new - 1) * step), first)


def _stock_arguments(checkpoint: Checkpoint) -> StockArguments:
    found, source, options = checkpoint.model_class, checkpoint.source, checkpoint.options
    adapter = checkpoint.adapter and checkpoint.adapter.file("adapter_config.json")
    arguments = checkpoint.model_arguments | ({"gguf_file": checkpoint.gguf.name} if checkpoint.gguf else {})
    name = found._auto_class or found.__name__  # only a model's own code has the first
    return StockArguments(
        "AutoModelForCausalLM" if checkpoint.projector else name,  # transformers reads no projector
        source.location,
        arguments | source.hub | ({"trust_remote_code": True} if options.trust_remote_code else {}),
        str(adapter.parent) if adapter and checkpoint.adapter is not source else None,
        None if quantization_of(checkpoint) else options.quantize,
    )
