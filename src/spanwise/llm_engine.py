"""Loads a model, and joins the front end, the engine and the worker around it.

    request -> frontend.add -> scheduler -> executor -> frontend.take -> events

A model that writes text has a `Frontend` and a `Worker` at the two ends. One that embeds or reranks has a
`PoolingFrontend` and a `Pooler`.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from spanwise.checkpoint.fingerprint import digests, stamps
from spanwise.checkpoint.tasks import require_generation, with_task
from spanwise.checkpoint.tokens import embedding_rows
from spanwise.compat.own_generate import fit_generate
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.core import EngineCore
from spanwise.engine.events import Event, Fingerprint, ModelInfo, Progress
from spanwise.engine.request import AnyRequest
from spanwise.engine.sequence import Sequence
from spanwise.findings import Finding, raise_errors, refusal
from spanwise.frontend.frontend import Frontend
from spanwise.frontend.input_processor import InputProcessor
from spanwise.frontend.pooling import PoolingFrontend, PoolingInputs
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.planning.pipeline import GpusByRank, divide_gpus, on_one_machine, without_old_cards
from spanwise.planning.plan import Plan
from spanwise.planning.reasons import left_out
from spanwise.planning.replicas import plan_replicas
from spanwise.planning.selection import USEFUL_CONTEXTS
from spanwise.quantization.layers.fast_paths import kernels_in_use
from spanwise.runtime.generation_config import check_fields, has_beams, merge_inner_config, stored_config, unapplied
from spanwise.runtime.loader import Loader
from spanwise.worker.loading import check_behaviour, check_description, placement_of, reporting_progress
from spanwise.worker.pooler import Pooler, load_head
from spanwise.worker.processors import drop_invalid
from spanwise.worker.rank_group import RankGroup
from spanwise.worker.speculation.speculator import Speculation
from spanwise.worker.step_tracer import StepTracer
from spanwise.worker.worker import Worker


def plan_engine(
    model: str, options: LoadOptions, stages: int = 1, gpus: list[Gpu] | None = None, with_remedies: bool = True
) -> Loader:
    """Plan a model for the engine, on these GPUs or else on this machine's.

    With several `stages` the plan is the one that a pipeline's ranks will arrive at. It is for showing, not loading,
    and so is the plan of several replicas.
    """
    machine = describe_gpus() if gpus is None else gpus
    if options.replica_count > 1:
        return _plan_replicas(model, options, stages, machine, with_remedies)
    dealt = divide_gpus(machine, options, stages) if stages > 1 and options.device_map is None else []
    if not dealt:
        return Loader.prepare(model, options, None, machine, with_remedies, StepTracer)
    merged = replace(options, gpus="all", max_memory=None)

    def plan(gpus_by_rank: GpusByRank, is_last: bool) -> Loader:
        return Loader.prepare(model, merged, None, on_one_machine(gpus_by_rank), with_remedies and is_last, StepTracer)

    whole, used = plan_stages(dealt, plan, may_choose=options.gpus is None)
    shares = (f"GPU {', '.join(str(gpu.index) for gpu in own)}" for own in used)
    reasons = whole.plan.reasons | {"stages": f"{stages}, as asked: {'; '.join(shares)}"}
    if options.gpus is None:
        reasons["gpus"] = "all there are" if used is dealt else f"all the newer ones{left_out(on_one_machine(dealt))}"
    return replace(whole, plan=replace(whole.plan, reasons=reasons))


def _plan_replicas(
    model: str, options: LoadOptions, stages: int, machine: Iterable[Gpu], with_remedies: bool
) -> Loader:
    first: Loader | None = None

    def plan_one(own: LoadOptions, gpus: list[Gpu], with_remedies: bool) -> Plan:
        nonlocal first
        loader = plan_engine(model, own, stages, gpus, with_remedies)
        first = first or loader
        return loader.plan

    together = plan_replicas([*machine], options, stages, plan_one, with_remedies)
    assert first
    return replace(first, plan=together, whole_prompts=None)


def plan_stages(
    gpus_by_rank: GpusByRank, plan: Callable[[GpusByRank, bool], Loader], may_choose: bool
) -> tuple[Loader, GpusByRank]:
    """Plan a pipeline, without the cards before Ampere if it `may_choose` and the others hold a useful context.

    `plan` gets the GPUs to try, and whether they are the last choice. Returns its result, and those GPUs.
    """
    if may_choose and (newer := without_old_cards(gpus_by_rank)):
        loader = plan(newer, False)
        useful = min(USEFUL_CONTEXTS[0], loader.checkpoint.context_limit or USEFUL_CONTEXTS[0])
        if loader.plan.fits and (loader.plan.longest_context or useful) >= useful:
            return loader, newer
    return plan(gpus_by_rank, True), gpus_by_rank


class LLMEngine:
    """Runs a model in this one process. Rank 0 of several, a `Leader`, replaces how it plans, and its `RankGroup`."""

    frontend: Frontend | PoolingFrontend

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
        return self._start_pooling(loader) if loader.checkpoint.pooling else self._start_generation(loader)

    def add_request(self, request: AnyRequest, emit: Callable[[Event], None]) -> Callable[[], None]:
        """Queue a request, or emit why not, and return the function that cancels it. Any thread may do this."""
        return self.frontend.add(request, emit)

    def step(self) -> None:
        for output in self.core.step():
            self.frontend.take(output)
        if not self.core.busy and isinstance(self.frontend, Frontend):
            self.frontend.forget_last_prompt()

    def reset(self) -> None:
        """Drop every request and the prefix cache, which an interrupted step may have left in any state."""
        self.core.reset(self.worker.new_scheduler())
        self.worker.forget_all()

    def use_idle_time(self) -> None:
        """Do what needn't delay the first answer, and shouldn't delay a later one."""
        if isinstance(self.frontend, Frontend):
            self.frontend.use_idle_time()

    def _plan(self) -> Loader:
        self._notify(Progress("planning"))
        model, options = self._config.model, self._config.options
        if self._config.is_serving and (settled := with_task(model, options)).pools:  # only a server has a use for it
            return plan_engine(model, settled)
        require_generation(model, options)
        return plan_engine(model, options)

    def _start_generation(self, loader: Loader) -> ModelInfo:
        config, checkpoint, plan = self._config, loader.checkpoint, loader.plan
        if draft := loader.for_draft():
            draft.check()
        check_description(checkpoint)
        raise_errors(self._check_generation_config(stored_config(checkpoint)))
        self._input_processor = inputs = InputProcessor.of(checkpoint, config.template)
        if config.needs_template:
            inputs.require_template()
        if config.needs_images and not inputs.takes_images:
            raise refusal("image", f"{checkpoint.name} is a text model, and takes no images.")

        model = self._load_weights(loader, generates=True)
        if checkpoint.family:
            checkpoint.family.prepare(model)
        fit_generate(model, inputs.tokenizer, set(inputs.example))
        if getattr(model, "generation_config", None):
            self._settle_generation_config(model)

        contexts, ranks = config.kv_cache_contexts, self._start_ranks(loader, model)
        notify = self._notify if contexts > 1 else partial(_unless_about_batching, self._notify)
        speculation = Speculation.planned(loader, model, self._notify, draft)
        further = config.debug, speculation, config.options.host_cache, inputs.trial_prompt
        self.worker = worker = Worker(model, inputs.example, contexts, ranks, notify, *further)
        if worker.batching and worker.batching.pictures:
            inputs.placeholder = worker.batching.pictures.placeholder
        if not (worker.batching and worker.batching.trial.is_causal):
            check_behaviour(model, checkpoint, inputs.example)
        self.frontend = Frontend(inputs, worker, self._start_core(worker), config)
        if contexts > 1 and inputs.output_format.warning:
            self._notify(inputs.output_format.warning)
        return ModelInfo(
            placement=placement_of(plan, config),
            served_context=worker.served_context,
            max_images=plan.images * inputs.takes_images,
            has_template=inputs.has_template,
            takes_tools=inputs.takes_tools,
            fast_paths=frozenset(kernels_in_use(model) | (worker.batching.fast.in_use if worker.batching else set())),
        )

    def _start_pooling(self, loader: Loader) -> ModelInfo:
        config, checkpoint, plan = self._config, loader.checkpoint, loader.plan
        inputs = PoolingInputs(checkpoint, loader.needs.model, plan.max_context)
        head = load_head(inputs.config)
        model = self._load_weights(loader, generates=False)
        pooler = Pooler(model, head, inputs, plan, self._notify, config.debug)
        self.frontend = PoolingFrontend(inputs, pooler, self._start_core(pooler), config.debug)
        return ModelInfo(
            placement=placement_of(plan, config),
            served_context=inputs.context,
            fast_paths=frozenset(kernels_in_use(model)),
            model_type="rerank" if checkpoint.options.task == "rerank" else "embedding",
        )

    def _load_weights(self, loader: Loader, generates: bool) -> Any:
        for finding in loader.plan.findings:
            self._notify(finding)
        if self._config.reports_fingerprint:
            self._notify(Fingerprint(*digests(loader.checkpoint)))
        with reporting_progress(loader, self._notify):
            model = loader.load(self._notify, generates=generates)
        if not self._config.reports_fingerprint:
            self._notify(Fingerprint(stamps(loader.checkpoint)))
        return model

    def _start_ranks(self, loader: Loader, model: Any) -> RankGroup:
        return RankGroup.for_loaded(loader, model)

    def _start_core(self, executor: Worker | Pooler) -> Callable[..., None]:
        """Returns the function that queues sequences. It doesn't hold the engine, whose memory a cycle would keep."""
        self.core = EngineCore(executor.new_scheduler(), executor)
        return partial(_queue, self.core, self.request_queued)

    def _check_generation_config(self, config: Any) -> list[Finding]:
        findings = check_fields(config, self._config.options)
        if self._config.rank and has_beams(config):
            config.num_beams, ranks = 1, "tensor parallelism" if self._config.options.shard_count > 1 else "a pipeline"
            why = f"{ranks} can't reorder its KV caches"
            findings.append(unapplied("num_beams", why, self._config.options))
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


def _queue(core: EngineCore, queued: threading.Event, *sequences: Sequence) -> None:
    for sequence in sequences:
        core.scheduler.add(sequence)
    queued.set()


def _unless_about_batching(notify: Callable[[Finding], None], finding: Finding) -> None:
    """A single chat needs no news of batching."""
    if finding.cause != "batching":
        notify(finding)
