"""All that one server has. Each route finds it on the application."""

import socket
import threading
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from spanwise.machine.doctor.report import Report
from spanwise.server.adviser import Adviser
from spanwise.server.launching.launcher import Launcher
from spanwise.server.roster import Roster


@dataclass
class Site:
    listener: socket.socket
    roster: Roster
    adviser: Adviser
    api_key: str | None
    simulated: str | None  # the virtual GPUs, in words, for the page to say so
    fetches_images: bool
    launcher: Launcher | None = None  # None for a server of one model
    report: Report | None = None  # the doctor's last
    closing: threading.Event = field(default_factory=threading.Event)


async def _site_of(request: Request) -> Site:
    return request.app.state.site


ThisSite = Annotated[Site, Depends(_site_of)]
