"""Loads a model, and joins the front end, the engine and the worker around it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from spanwise.checkpoint.fingerprint import digests, stamps
from spanwise.checkpoint.tasks import require_generation
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.compat.own_generate import fit_generate
from spanwise.engine.config import EngineConfig
from spanwise.engine.core import EngineCore
from spanwise.engine.events import Event, Fingerprint, ModelInfo, Progress
from spanwise.engine.request import AnyRequest
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, raise_errors, refusal
from spanwise.frontend.frontend import Frontend
from spanwise.frontend.input_processor import InputProcessor
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.generation_config import check_fields, has_beams, merge_inner_config, stored_config, unapplied
from spanwise.runtime.loader import Loader
from spanwise.worker import left_to_right
from spanwise.worker.drafters.speculator import Speculation
from spanwise.worker.loading import placement_of, reporting_progress
from spanwise.worker.processors import drop_invalid
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.worker import Worker


class LLMEngine:
    """Runs a model in this one process. A pipeline's `Leader` replaces how it plans, and its `RankGroup`."""

    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        """`notify` gets the findings and events that are about the engine as a whole."""
        self._config, self._notify = config, notify
        self.request_queued = threading.Event()

    @property
    def busy(self) -> bool:
        return self.core.busy

    @torch.no_grad()
    def load(self) -> ModelInfo:
        loader = self._plan()
        loader.check()
        if draft := loader.for_draft():
            draft.check()
        checkpoint, plan = loader.checkpoint, loader.plan
        left_to_right.check_description(checkpoint)
        raise_errors(self._check_generation_config(stored_config(checkpoint)))
        self._input_processor = inputs = InputProcessor.of(checkpoint, self._config.template)
        if self._config.needs_template:
            inputs.require_template()
        if self._config.needs_images and not inputs.takes_images:
            raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")
        for finding in plan.findings:
            self._notify(finding)
        if self._config.reports_fingerprint:
            self._notify(Fingerprint(*digests(checkpoint)))

        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify, generates=True)
        if not self._config.reports_fingerprint:
            self._notify(Fingerprint(stamps(checkpoint)))
        if checkpoint.family:
            checkpoint.family.prepare(model)
        fit_generate(model, inputs.tokenizer, set(inputs.example))
        if getattr(model, "generation_config", None):
            self._settle_generation_config(model)
        contexts = self._config.kv_cache_contexts

        def notify(finding: Finding) -> None:
            if contexts > 1 or finding.cause != "batching":  # a single chat needs no news of batching
                self._notify(finding)

        ranks = self._start_ranks(loader, model)
        speculation = Speculation(draft) if self._config.options.speculate else None
        self.worker = worker = Worker(model, inputs.example, contexts, ranks, notify, self._config.debug, speculation)
        if not (worker.batching and worker.batching.trial.is_causal):
            left_to_right.check_behaviour(model, checkpoint, inputs.example)
        self.core = EngineCore(worker.new_scheduler(), worker)
        self.frontend = Frontend(inputs, worker, partial(_queue, self.core, self.request_queued), self._config.debug)
        if self._config.is_serving:
            self.frontend.prepare_to_serve()
        if contexts > 1 and inputs.output_format.warning:
            self._notify(inputs.output_format.warning)

        return ModelInfo(
            placement=placement_of(plan, self._config),
            served_context=worker.served_context,
            max_images=plan.images * inputs.takes_images,
            has_template=inputs.has_template,
            takes_tools=inputs.takes_tools,
            fast_paths=frozenset(kernels_in_use(model) | (worker.batching.fast.in_use if worker.batching else set())),
        )

    def add_request(self, request: AnyRequest, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Queue a request, or emit why not, and return the function that cancels it. Any thread may do this."""
        return self.frontend.add(request, emit)

    def step(self) -> None:
        for output in self.core.step():
            self.frontend.take(output)
        if not self.core.busy:
            self.frontend.forget_last_prompt()

    def use_idle_time(self) -> None:
        """Do what needn't delay the first answer, and shouldn't delay a later one."""
        if self._config.is_serving:
            self.frontend.prepare_grammars()

    def _check_generation_config(self, config: Any) -> list[Finding]:
        findings = check_fields(config, self._config.options)
        if self._config.rank and has_beams(config):
            config.num_beams = 1
            findings.append(unapplied("num_beams", "a pipeline can't reorder its KV caches", self._config.options))
        return findings

    def _settle_generation_config(self, model: Any) -> None:
        """The loaded model's may have more than its file: the settings in config.json, and its language model's."""
        merge_inner_config(model)
        findings = self._check_generation_config(model.generation_config)
        vocabulary = max(embedding_rows(model) or 0, len(self._input_processor.tokenizer))
        findings += drop_invalid(model, vocabulary, self._config.options)
        raise_errors(findings)
        for finding in findings:
            self._notify(finding)

    def _plan(self) -> Loader:
        self._notify(Progress("planning"))
        require_generation(self._config.model, self._config.options)
        return Loader.prepare(self._config.model, self._config.options)

    def _start_ranks(self, loader: Loader, model: Any) -> RankGroup:
        return RankGroup.for_loaded(loader, model)


def _queue(core: EngineCore, queued: threading.Event, sequence: Sequence) -> None:
    core.scheduler.add(sequence)
    queued.set()
