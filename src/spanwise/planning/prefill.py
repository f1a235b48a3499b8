"""Says in an engine's plan how it will read a prompt, and what stays in host memory."""

from dataclasses import replace

from spanwise.planning.layout import PlacementProblem
from spanwise.planning.plan import Plan
from spanwise.utils.units import counted, format_size


def with_prefill(plan: Plan, problem: PlacementProblem) -> Plan:
    needs, reasons = problem.needs, dict(plan.reasons)
    if not (needs.for_engine and problem.gpus):
        return plan
    if plan.host_embedding and problem.options.device_map is None:
        why = ", so that the rest fits" * plan.fits
        reasons["embedding"] = f"its {format_size(plan.host_embedding)} stay in host memory{why}"
    if whole := next(filter(None, (needs.not_chunked(plan.context, gpu.capability) for gpu in problem.gpus)), None):
        how = "by generate(), one request at a time" if whole.uses_generate else "budgeted in one piece"
        return replace(plan, reasons=reasons | {"prefill": f"{how}, because {whole.reason}"})
    footprint = needs.profiler.footprint(plan.context, problem.gpus[0].capability)
    longest = needs.profiler.footprint(plan.max_context, problem.gpus[0].capability)
    picture_tokens = max(footprint.picture_tokens, longest.picture_tokens) or None
    picture = f", and one picture of {picture_tokens:,} at a time" if picture_tokens else ""
    streamed = problem.streaming.chunk if problem.streaming else None
    reasons["prefill"] = f"in chunks of up to {counted(streamed or footprint.chunk, 'token')}{picture}"
    return replace(
        plan, reasons=reasons, prefill_chunk=footprint.chunk, picture_tokens=picture_tokens, streamed_chunk=streamed
    )
