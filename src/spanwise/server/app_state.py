"""The state of one server, which each route gets as a dependency."""

import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from spanwise.diagnostics.doctor.report import Report
from spanwise.server.launching.launcher import Launcher
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry


@dataclass
class AppState:
    listener: socket.socket
    registry: ModelRegistry
    planner: PlannerClient
    api_key: str | None
    simulated: str | None  # the virtual GPUs, in words, for the page to say so
    fetches_images: bool
    separates_reasoning: bool  # in chat completions that don't say
    allowed_origins: Sequence[str]
    allowed_hosts: Sequence[str]  # further names under which a server without a key answers
    launcher: Launcher | None = None  # None for a server of one model
    report: Report | None = None  # the doctor's last
    doctor_running: threading.Lock = field(default_factory=threading.Lock)
    closing: threading.Event = field(default_factory=threading.Event)


async def _state_of(request: Request) -> AppState:
    return request.app.state.spanwise


State = Annotated[AppState, Depends(_state_of)]
