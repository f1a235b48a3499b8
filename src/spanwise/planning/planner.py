"""Makes every automatic choice, each with its reason, from descriptions of a model and a machine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from spanwise.checkpoint.draft import require_same_tokens
from spanwise.checkpoint.model import Checkpoint
from spanwise.config import MTP
from spanwise.findings import Finding, by_severity, raise_errors
from spanwise.hardware.gpus import Gpu
from spanwise.planning.blocks import find_blocks
from spanwise.planning.checks import check_layout
from spanwise.planning.experts import choose_experts_kernel
from spanwise.planning.gpu_selection import allowed, check_kernels
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.plan import Plan, Remedy
from spanwise.planning.precision import choose_attention
from spanwise.planning.prefill import with_prefill
from spanwise.planning.reasons import placement_reasons, size_reasons
from spanwise.planning.remedies import RemedySearch
from spanwise.planning.selection import fastest, with_longest_context
from spanwise.planning.shortfall import is_shortfall, listed, too_large
from spanwise.planning.sizing import Placement, Sizer
from spanwise.planning.speculation import Candidate, SpeculationChoice, as_asked, by_default, require_head, ruled_out
from spanwise.planning.streaming import with_streamed_experts
from spanwise.planning.tensor_parallel import ShardedProblem
from spanwise.planning.tracing.engine_profiler import Engine
from spanwise.planning.user_map import parse_map, repair_map

_MAX_SEARCHED_CONTEXT = 131_072  # as far as the search goes for a model that states no limit


class Planner:
    def __init__(self, checkpoint: Checkpoint, machine: Sequence[Gpu], engine: Engine | None = None) -> None:
        """With an `engine` the plan is for that, and otherwise for the model's own `generate()`."""
        self._checkpoint, self._machine, self._options = checkpoint, machine, checkpoint.options
        self._engine = engine
        if self._options.speculate == MTP:
            require_head(checkpoint)
        self._sizer = sizer_for(checkpoint, engine)
        self._planned_context = self._sizer.context(self._options)
        self._search_limit = checkpoint.context_limit or _MAX_SEARCHED_CONTEXT
        self._findings = list(self._sizer.findings)

    def plan(self, with_remedies: bool = True) -> tuple[Plan, PlacementProblem]:
        """The search for remedies takes most of the time, for a model that doesn't fit."""
        if self._engine is None and self._options.shard_count * self._options.replica_count > 1:
            self._options.require_no_engine()
        problem, layout = self._choose() if self._options.device_map is None else self._follow_map()
        problem, layout = with_streamed_experts(problem, layout, self._planned_context)
        (problem, layout, longest), speculation = self._with_speculation(self._with_longest_context(problem, layout))
        problem = problem.keeping(layout)
        if longest and problem.gpus:
            layout = problem.with_longest_activations(layout, longest)
        if problem.gpus or self._options.device_map is None:
            self._findings += check_kernels(self._machine, problem.gpus, self._options)
        self._findings += check_layout(self._checkpoint, problem, layout)
        remedies = self._report_shortfall(problem, layout, with_remedies)
        dtype = self._sizer.dtype(self._options, problem.gpus)
        attention = choose_attention(self._options.attention, dtype.value, problem.gpus, self._sizer.model)
        self._findings += (*dtype.findings, *attention.findings, *speculation.findings)
        reasons = dict(placement_reasons(problem, layout, self._planned_context, self._machine))
        reasons.update(dtype=dtype.reason, attention=attention.reason)
        experts_kernel = choose_experts_kernel(problem.needs.model, self._options)
        holds_more = bool(longest and self._holds_more(problem, longest))
        reasons.update(size_reasons(problem, self._planned_context, longest, holds_more, experts_kernel))
        if speculation.reason:
            reasons["speculation"] = speculation.reason
        quantization = problem.needs.quantization
        plan = Plan(
            model=self._checkpoint.name,
            fits=not any(map(is_shortfall, self._findings)),
            dtype=dtype.value,
            attention=attention.value,
            quantization=quantization.title if quantization and not quantization.is_expanded else None,
            context=self._planned_context,
            batch=self._options.batch,
            images=self._sizer.images(self._options),
            max_tiles=self._checkpoint.max_tiles,
            device_map=layout.device_map,
            gpus=layout.allocations,
            cpu_weights=layout.cpu_weights,
            longest_context=longest,
            reasons=reasons,
            findings=by_severity(self._findings),
            experts_kernel=experts_kernel,
            remedies=remedies,
            max_pixels=self._options.max_pixels,
            kv_cache=self._options.kv_cache if problem.needs.for_engine else None,
            host_embedding=layout.host_embedding,
            speed=problem.speed(layout, self._planned_context),
            speculation=speculation.method,
            ranks=tuple(problem.rank_shares(layout)) if isinstance(problem, ShardedProblem) else (),
            shards=layout.shards,
        )
        plan = with_prefill(plan, problem)
        self._sizer.forget_pictures()
        return plan, problem

    def needs(self, dtype: str | None = None) -> MemoryNeeds:
        """The whole model's needs, for a rank that has been given its plan, which has that `dtype`."""
        return self._sizer.needs(replace(self._options, dtype=dtype or self._options.dtype), self._machine)

    def _choose(self) -> Placement:
        options, sizer = self._options, self._sizer
        if allowed(self._machine, options):
            return fastest(sizer, options, self._machine)
        why = "no GPU can be used" if self._machine else "no GPU found"
        self._findings.append(Finding("gpu-missing", f"{why}: running on the CPU.", severity="note"))
        return sizer.on_cpu(options)

    def _follow_map(self) -> Placement:
        """Use the user's device map, repaired where it must be."""
        given, notes = parse_map(self._options.device_map)
        device_map, repairs = repair_map(given, self._sizer.model, find_blocks(self._sizer.model))
        self._findings += notes + repairs
        indices = [place for place in dict.fromkeys(device_map.values()) if isinstance(place, int)]
        if not indices:
            return self._sizer.on_cpu(self._options)
        self._options = replace(self._options, gpus=indices)
        problem = self._sizer.problem(self._options, allowed(self._machine, self._options))
        return problem, problem.measure(device_map, self._planned_context)

    def _with_speculation(self, chosen: Candidate) -> tuple[Candidate, SpeculationChoice]:
        """By default, the GPUs are chosen without the MTP head, which is then tried on those."""
        (problem, layout, _), context = chosen, self._planned_context
        if self._options.speculate is not None:
            return chosen, as_asked(problem, context)
        if choice := ruled_out(self._checkpoint, chosen, context):
            return chosen, choice
        drafting = self._with_longest_context(*self._with_head(problem, layout))
        choice = by_default(chosen, drafting, context)
        return drafting if choice.method else chosen, choice

    def _with_head(self, plain: PlacementProblem, layout: Layout) -> Placement:
        options, context = replace(self._options, speculate=MTP), self._planned_context
        if not plain.gpus:
            return self._sizer.on_cpu(options)
        problem = replace(self._sizer.problem(options, plain.gpus), by_speed=plain.by_speed)
        is_free = options.device_map is None
        return problem, problem.lay_out(context) if is_free else problem.measure(layout.device_map, context)

    def _report_shortfall(self, problem: PlacementProblem, layout: Layout, with_remedies: bool) -> tuple[Remedy, ...]:
        """If the GPUs or the host have too little memory, say so, with the changes that would do."""
        of_host = [each for each in self._findings if each.cause == "out-of-memory"]
        if layout.fits and not (of_host and self._options.device_map is None):
            return ()
        as_given = replace(problem, options=self._checkpoint.options)
        remedies = RemedySearch(self._sizer, as_given, self._machine).remedies() if with_remedies else ()
        if not layout.fits:
            self._findings.append(
                too_large(problem, layout, self._planned_context, self._sizer.images(self._options), remedies)
            )
        elif remedies:
            self._findings[self._findings.index(of_host[0])] = replace(of_host[0], fix=listed(remedies))
        return remedies

    def _with_longest_context(self, problem: PlacementProblem, layout: Layout) -> Candidate:
        """If no context was requested, the longest that the chosen GPUs hold, and a split that holds it."""
        context, limit = self._planned_context, self._search_limit
        if self._options.requested_context or not layout.fits:
            return Candidate(problem, layout, None)
        if not problem.gpus:
            return Candidate(problem, layout, limit)
        if layout.cpu_weights or limit <= context:
            return Candidate(problem, layout, context)
        if self._options.device_map is not None:
            return Candidate(problem, layout, problem.longest_context(context, limit, layout.device_map))
        return Candidate(problem, *with_longest_context(problem, layout, context, limit))

    def _holds_more(self, problem: PlacementProblem, longest: int) -> bool:
        """Whether the GPUs hold an eighth more, with a slower split or with the embedding in host memory."""
        longer = min(longest * 9 // 8, self._search_limit)
        may_gain = (problem.by_speed or problem.needs.host_embedding) and self._options.device_map is None
        return bool(may_gain and problem.gpus and longer > longest) and (
            replace(problem, by_speed=False).lay_out(longer).fits
        )


def sizer_for(checkpoint: Checkpoint, engine: Engine | None) -> Sizer:
    return Sizer(checkpoint, partial(_draft_size, checkpoint, engine), engine)


def _draft_size(target: Checkpoint, engine: Engine | None, draft: Checkpoint, gpus: Sequence[Gpu]) -> int:
    """All that the draft model needs on a GPU. On the CPU, its weights."""
    if target.headers.files:
        require_same_tokens(target, draft)
    plan, _ = Planner(draft, gpus, engine).plan()
    raise_errors(plan.findings)
    return plan.gpus[0].needed if plan.gpus else plan.cpu_weights
