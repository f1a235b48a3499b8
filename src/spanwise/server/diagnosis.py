"""/api/machine, /api/doctor and /api/explain."""

import threading
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Body
from pydantic import BaseModel, ConfigDict

from spanwise import logs
from spanwise.findings import refusal
from spanwise.machine.doctor.examination import examine
from spanwise.server.errors import AsciiJson
from spanwise.server.site import ThisSite

router = APIRouter(prefix="/api", default_response_class=AsciiJson)
_examining = threading.Lock()


class Examination(BaseModel):
    model_config = ConfigDict(extra="forbid")
    skip_links: bool = False


class Log(BaseModel):
    log: str


@router.get("/machine")
def machine(site: ThisSite) -> dict[str, Any]:
    gpus = site.launcher.gpus() if site.launcher else site.adviser.gpus()
    return {"simulated": site.simulated, "gpus": gpus, "doctor": site.report and site.report.as_dict()}


@router.post("/doctor")
def doctor(asked: Annotated[Examination, Body(default_factory=Examination)], site: ThisSite) -> dict[str, Any]:
    if not _examining.acquire(blocking=False):
        raise refusal("overloaded", "the doctor is at work already.", "its report will be in GET /api/machine")
    try:
        allowed = [gpu["index"] for gpu in site.launcher.gpus()] if site.launcher else None
        report = examine(not asked.skip_links, lambda risk: None, allowed)  # the page and the manual tell the risk
    finally:
        _examining.release()
    site.report = report = report.as_simulated() if site.simulated else report
    return report.as_dict()


@router.post("/explain")
def explain(asked: Log) -> dict[str, Any]:
    return {"findings": [*map(asdict, logs.explain(asked.log))]}
