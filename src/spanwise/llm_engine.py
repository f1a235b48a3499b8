"""The engine without its process: loads the model, takes requests, and runs steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from spanwise.checkpoint.fingerprint import digests, stamps
from spanwise.checkpoint.tasks import require_generation
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.compat.own_generate import fit_generate
from spanwise.worker import left_to_right
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Event, Fingerprint, ModelInfo, Progress
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.frontend import Intake
from spanwise.worker.worker import EngineLoop
from spanwise.worker.processors import drop_invalid
from spanwise.engine.request import AnyRequest
from spanwise.worker.rank_group import Executor
from spanwise.frontend.output_processor import Sequence
from spanwise.worker.drafters.setup import Speculation
from spanwise.findings import Finding, raise_errors, refusal
from spanwise.patches import loading_progress
from spanwise.planning.plan import Plan
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.generation_config import check_fields, has_beams, merge_inner_config, stored_config, unapplied
from spanwise.runtime.loader import Loader


class EngineCore:
    """Runs a model in this one process. A pipeline's `Leader` replaces how it plans, and its executor."""

    def __init__(self, config: EngineConfig, notify: Callable[[Any], None]) -> None:
        """`notify` gets the findings and events that are about the engine as a whole."""
        self._config, self._notify = config, notify
        self.request_queued = threading.Event()

    @property
    def busy(self) -> bool:
        return self.loop.busy

    @property
    def is_alone(self) -> bool:
        """Whether this step generates a whole answer, whose events can't wait for its end."""
        return self.loop.is_alone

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

        executor = self._start_executor(loader, model)
        speculation = Speculation(draft) if self._config.options.speculate else None
        self.loop = EngineLoop(model, inputs.example, contexts, executor, notify, self._config.debug, speculation)
        if not (self.loop.batching and self.loop.batching.trial.is_causal):
            left_to_right.check_behaviour(model, checkpoint, inputs.example)
        self._intake = Intake(model, inputs, self.loop, self.request_queued, self._config.debug)
        if self._config.is_serving:
            self._intake.prepare_to_serve()
        if contexts > 1 and inputs.output_format.warning:
            self._notify(inputs.output_format.warning)

        return ModelInfo(
            placement=placement_of(plan, self._config),
            served_context=self.loop.served_context,
            max_images=plan.images * inputs.takes_images,
            has_template=inputs.has_template,
            takes_tools=inputs.takes_tools,
            fast_paths=frozenset(
                kernels_in_use(model) | (self.loop.batching.fast.in_use if self.loop.batching else set())
            ),
        )

    def add_request(self, request: AnyRequest, emit: Callable[[Event], None]) -> Sequence | None:
        """Queue a request, or emit why not. Other threads may do this while one runs steps."""
        return self._intake.add(request, emit)

    def step(self) -> None:
        self.loop.step()
        if not self.loop.busy:
            self._intake.forget_last_prompt()

    def use_idle_time(self) -> None:
        """Do what needn't delay the first answer, and shouldn't delay a later one."""
        if self._config.is_serving:
            self._intake.prepare_grammars()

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

    def _start_executor(self, loader: Loader, model: Any) -> Executor:
        return Executor.for_loaded(loader, model)


def placement_of(plan: Plan, config: EngineConfig) -> str:
    places, rank = ", ".join(map(str, dict.fromkeys(plan.device_map.values()))), config.rank
    where = f"in {rank.count} stages" if rank else "on the CPU" if places == "cpu" else f"on GPU {places}"
    return f"{plan.dtype} {where}"


@contextmanager
def reporting_progress(loader: Loader, notify: Callable[[Progress], None]) -> Iterator[None]:
    """Around the reading of the weights."""
    notify(Progress("loading"))
    with loading_progress.applied(lambda loaded: notify(Progress("loading", loaded)), bool(loader.needs.recipe)):
        yield
    notify(Progress("checking", 1))
