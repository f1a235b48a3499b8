"""Decides what drafts tokens, and says why. Unasked, that is the checkpoint's MTP head, if it costs nothing needed."""

from dataclasses import dataclass
from typing import NamedTuple

from spanwise.checkpoint.model import Checkpoint
from spanwise.config import MTP, NGRAM, NO_SPECULATION
from spanwise.findings import Finding, refusal
from spanwise.planning.host import host_room
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.plan import DRAFT_MODEL
from spanwise.planning.selection import USEFUL_CONTEXTS, is_noticeably_slower
from spanwise.planning.tracing.engine_profiler import NotChunked
from spanwise.quantization.mtp import promises_head, why_no_head
from spanwise.utils.units import counted, format_size

_TURN_ON = f"--speculate {MTP} plans for it all the same"


class Candidate(NamedTuple):
    """A placement, with the longest context that it holds if none was requested."""

    problem: PlacementProblem
    layout: Layout
    longest: int | None


@dataclass(frozen=True)
class SpeculationChoice:
    method: str | None = None  # as `Plan.speculation` has it
    reason: str | None = None  # None where there is nothing to say: nothing was asked for, and there is no head
    findings: tuple[Finding, ...] = ()


def no_speculation(reason: object) -> Finding:
    return Finding("speculation", f"speculation is off, because {reason}.", "leave --speculate out", "warning")


def require_head(checkpoint: Checkpoint) -> None:
    if why := why_no_head(checkpoint):
        message = f"{checkpoint.name} can't draft with an MTP head, because {why}."
        raise refusal("speculation", message, f"--speculate {NGRAM}, a draft model, or --speculate {NO_SPECULATION}")


def as_asked(problem: PlacementProblem, context: int) -> SpeculationChoice:
    """For a plan that was made with `--speculate`."""
    options = problem.options
    if not options.asks_to_speculate:
        return SpeculationChoice(reason="as asked")
    if why := _why_impossible(problem, context):
        return SpeculationChoice(None, why, (no_speculation(why),))
    if options.draft_model:
        return SpeculationChoice(DRAFT_MODEL, f"as asked: {options.draft_model} drafts")
    drafter = "the checkpoint's MTP head drafts" if problem.needs.head else "drafts come from the text so far"
    return SpeculationChoice(str(options.speculate), f"as asked: {drafter}")


def _why_impossible(problem: PlacementProblem, context: int) -> str | None:
    needs, whole = problem.needs, _not_chunked(problem, context)
    if whole and whole.uses_generate and needs.for_engine:
        return f"generate() answers for this model: {whole.reason}"
    if needs.split_points and needs.drafts_from_states and not needs.head:
        return "an assistant reads the keys of the last layers, which are in another stage of the pipeline"
    if problem.options.shard_count > 1 and needs.drafts_from_states and not needs.head:
        return "an assistant reads the keys of the last layers, of which each rank has only its own heads'"
    return None


def ruled_out(checkpoint: Checkpoint, plain: Candidate, context: int) -> SpeculationChoice | None:
    """The choice by default, if it is clear without planning for the head. `plain` is the placement without that."""
    problem, layout, _ = plain
    if not (problem.needs.for_engine and layout.fits and promises_head(checkpoint)):
        return SpeculationChoice()
    if why := why_no_head(checkpoint):
        return SpeculationChoice(reason=f"the MTP head can't be used, because {why}")
    if whole := _not_chunked(problem, context):
        return SpeculationChoice(reason=f"the MTP head isn't used, because {whole.reason}")
    if problem.gpus and layout.cpu_weights:
        return SpeculationChoice(reason=f"the MTP head would take room from offloaded weights; {_TURN_ON}")
    return None


def by_default(plain: Candidate, drafting: Candidate, context: int) -> SpeculationChoice:
    """Compare the placements without the head and with it, which are on the same GPUs."""
    if cost := _cost_of_head(plain, drafting, context):
        return SpeculationChoice(reason=f"the MTP head {cost}; {_TURN_ON}")
    longer = plain.longest if (plain.longest or 0) > (drafting.longest or 0) else None
    without = f", and leaves room for {longer:,} tokens" if longer else ""
    reason = f"the checkpoint has an MTP head, and it fits; --speculate {NO_SPECULATION} turns it off{without}"
    return SpeculationChoice(MTP, reason)


def _cost_of_head(plain: Candidate, drafting: Candidate, context: int) -> str | None:
    layout = drafting.layout
    if not layout.fits:
        return f"would need {format_size(layout.shortfall)} more at {counted(context, 'token')}"
    if layout.cpu_weights + layout.host_embedding > host_room(drafting.problem.options):
        return "would need more host memory than there is"
    if plain.longest and drafting.longest and drafting.longest < min(plain.longest, USEFUL_CONTEXTS[0]):
        return f"would shorten the context from {plain.longest:,} tokens to {drafting.longest:,}"
    if drafting.problem.gpus and drafting.problem.by_speed and is_noticeably_slower(drafting[:2], plain[:2], context):
        return "would move blocks to a slower GPU"
    return None


def _not_chunked(problem: PlacementProblem, context: int) -> NotChunked | None:
    """Nothing is traced for the CPU, so there only the worker finds out."""
    return problem.needs.not_chunked(context, problem.gpus[0].capability) if problem.gpus else None
