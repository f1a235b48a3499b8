"""/api/machine, /api/doctor and /api/explain."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from spanwise.diagnostics import logs
from spanwise.diagnostics.doctor.diagnose import diagnose
from spanwise.findings import refusal
from spanwise.server.app_state import State
from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson

router = APIRouter(prefix="/api", default_response_class=AsciiJson)
_EXPLAINER = ThreadPoolExecutor(1, "explain")  # so that long logs can't take up the threads that completions need


class DoctorRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    skip_links: bool = False
    include_busy: bool = False


class ExplainRequest(BaseModel):
    log: str


@router.get("/machine")
def machine(state: State) -> dict[str, Any]:
    gpus = state.launcher.gpus() if state.launcher else state.planner.gpus()
    running = state.doctor_running.locked()  # read first, so that a doctor that has ended comes with its report
    report = state.report and state.report.as_dict()
    return {"simulated": state.simulated, "gpus": gpus, "doctor": report, "doctor_running": running}


@router.post("/doctor")
def doctor(body: Annotated[DoctorRequest, body_from(DoctorRequest.model_validate)], state: State) -> dict[str, Any]:
    if not state.doctor_running.acquire(blocking=False):
        raise refusal("overloaded", "the doctor is at work already.", "its report will be in GET /api/machine")
    try:
        allowed = [gpu["index"] for gpu in state.launcher.gpus()] if state.launcher else None
        # The page and the manual tell the risk.
        report = diagnose(not body.skip_links, lambda risk: None, allowed, include_busy=body.include_busy)
        state.report = report = report.as_simulated() if state.simulated else report
    finally:
        state.doctor_running.release()
    return report.as_dict()


@router.post("/explain")
async def explain(body: Annotated[ExplainRequest, body_from(ExplainRequest.model_validate)]) -> dict[str, Any]:
    return {"findings": [*map(asdict, await asyncio.wrap_future(_EXPLAINER.submit(logs.explain, body.log)))]}
