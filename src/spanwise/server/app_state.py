"""The state of one server, which each route gets as a dependency."""

import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from spanwise.diagnostics.doctor.report import Report
from spanwise.server.exchange import Exchange
from spanwise.server.launching.launcher import Launcher
from spanwise.server.launching.on_demand import OnDemand
from spanwise.server.planner_client import PlannerClient
from spanwise.server.registry import ModelRegistry
from spanwise.server.served_model import ServedModel


@dataclass
class AppState:
    listener: socket.socket
    registry: ModelRegistry
    planner: PlannerClient
    api_key: str | None
    simulated: str | None  # the virtual GPUs, in words, for the page to say so
    fetches_images: bool
    separates_reasoning: bool | None  # in chat completions that don't say
    allowed_origins: Sequence[str]
    allowed_hosts: Sequence[str]  # further names under which a server without a key answers
    launcher: Launcher | None = None  # None for a server of one model
    on_demand: OnDemand | None = None  # likewise
    chores: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)  # run while it serves
    report: Report | None = None  # the doctor's last
    doctor_running: threading.Lock = field(default_factory=threading.Lock)
    closing: threading.Event = field(default_factory=threading.Event)

    async def name_of(self, asked: str | None) -> str:
        """The model that a request names. It needn't be loaded."""
        return await self.on_demand.uid_of(asked) if self.on_demand else self.registry.find(asked).name

    async def lease(self, asked: str | None, model_type: str | None, exchange: Exchange) -> ServedModel:
        """The model that a request names, which stays loaded until the exchange has ended."""
        exchange.model = name = await self.name_of(asked)
        on_demand = self.on_demand
        served_model = await on_demand.lease(name, model_type, exchange.held) if on_demand else self.registry.find(name)
        served_model.require_type(model_type or served_model.require_loaded().model_type)
        return served_model


async def _state_of(request: Request) -> AppState:
    return request.app.state.spanwise


State = Annotated[AppState, Depends(_state_of)]
