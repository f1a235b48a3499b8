"""What `LLMEngine` is to a model that writes text: loads the model, takes requests, and runs steps."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise.checkpoint.fingerprint import stamps
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Accepted, Event, Failed, Fingerprint, ModelInfo, Pooled, Progress
from spanwise.engine.failures import failure_of, is_fatal
from spanwise.engine.request import AnyRequest, PoolingRequest
from spanwise.findings import Finding, refusal
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.agreement import tolerance_for
from spanwise.runtime.loader import Loader
from spanwise.worker.loading import placement_of, reporting_progress
from spanwise.worker.pooling.inputs import PoolingInputs
from spanwise.worker.pooling.runner import PoolingRunner, load_head
from spanwise.worker.pooling.scheduler import MAX_ROWS, Job, PoolingScheduler, Row
from spanwise.worker.pooling.trial import trial_inputs, why_unbatchable


class PoolingCore:
    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        """`config.options.task` is "embed" or "rerank"."""
        self._config, self._notify = config, notify
        self.request_queued = threading.Event()

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @torch.no_grad()
    def load(self) -> ModelInfo:
        self._notify(Progress("planning"))
        loader = Loader.prepare(self._config.model, self._config.options)
        loader.check()
        checkpoint, plan = loader.checkpoint, loader.plan
        assert checkpoint.pooling
        self._inputs = PoolingInputs(checkpoint, loader.needs.model, plan.longest_context or plan.context)
        head = load_head(checkpoint.pooling)
        for finding in plan.findings:
            self._notify(finding)
        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify)
        self._notify(Fingerprint(stamps(checkpoint)))
        self._runner, self._dtype = PoolingRunner(model, checkpoint.pooling, head), plan.dtype

        context = self._inputs.context
        examples = trial_inputs(checkpoint.processor, context)
        self._dimensions = self._runner.run(examples[:1]).shape[1]
        if reason := why_unbatchable(self._runner, examples, tolerance_for(model, noise=0)):
            self._notify(Finding("batching", f"this model reads one input at a time, because {reason}.", "", "note"))
        self._scheduler = PoolingScheduler(plan.batch * plan.context, context, 1 if reason else MAX_ROWS)
        return ModelInfo(
            placement=placement_of(plan, self._config),
            served_context=context,
            max_images=0,
            has_template=False,
            takes_tools=False,
            fast_paths=frozenset(kernels_in_use(model)),
            model_type="rerank" if checkpoint.options.task == "rerank" else "embedding",
        )

    def add_request(self, request: AnyRequest, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Queue a request, or emit why not. One thread may do this while another runs steps."""
        try:
            job = self._job_for(request, emit)
        except Exception as error:
            emit(failure_of(error, self._config.debug))
            return lambda: None
        emit(Accepted())
        self._scheduler.add(job)
        self.request_queued.set()
        return job.cancel

    @torch.inference_mode()
    def step(self) -> None:
        if rows := self._scheduler.schedule():
            self._run(rows)

    def _job_for(self, request: AnyRequest, emit: Callable[[Event], None]) -> Job:
        if not isinstance(request, PoolingRequest):
            raise refusal("usage", "this model only embeds or reranks.", "ask one that writes text")
        dimensions = request.options.get("dimensions")
        if dimensions and dimensions > self._dimensions:
            message = f"dimensions is {dimensions:,}, and this model's embeddings have {self._dimensions:,}."
            raise refusal("usage", message, "leave dimensions out")
        return Job(self._inputs.process(request), dimensions, emit)

    def _run(self, rows: list[Row]) -> None:
        """A batch that raises is run again row by row, so that only the request at fault fails."""
        results = self._results(rows)
        if not isinstance(results, Failed):
            for row, result in zip(rows, results, strict=True):
                self._deliver(row, result)
        elif len(rows) == 1:
            rows[0].job.end(results)
        else:
            for row in rows:
                if not row.job.ended:
                    self._run([row])

    def _results(self, rows: list[Row]) -> Tensor | Failed:
        try:
            return self._runner.run([row.input for row in rows])
        except Exception as error:
            if is_fatal(error):
                raise
            return failure_of(error, self._config.debug)

    def _deliver(self, row: Row, result: Tensor) -> None:
        job, index = row.job, row.input.index
        if result.isfinite().all():
            values = self._runner.shortened(result, job.dimensions) if job.dimensions else result
            job.deliver(Pooled(index, values.numpy().astype("<f4").tobytes()))
            return
        message = f"the result for input {index} is infinite or NaN."
        if self._dtype == "float16":
            finding = Finding("fp16-overflow", f"{message} float16 holds numbers only up to 65504.", "--dtype float32")
        else:
            finding = Finding("non-finite", message, "check the checkpoint against its source")
        job.end(Failed((finding,)))
