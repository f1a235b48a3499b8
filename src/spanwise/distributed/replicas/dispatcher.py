"""Sends each request to a replica, and moves it to another for as long as it hasn't begun."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from spanwise.distributed.replicas.routing import Block, PrefixIndex, choose, is_much_busier
from spanwise.engine.client import EngineClient, status_of
from spanwise.engine.events import Accepted, Event, Failed, Finished, LastEvent, Started, TokenDelta
from spanwise.engine.recovery import Retries
from spanwise.engine.request import AnyRequest, PoolingRequest
from spanwise.findings import Finding


@dataclass(eq=False)
class Routed:
    """An open request."""

    request: AnyRequest
    deliver: Callable[[Event], None]
    blocks: Sequence[Block]
    retries: Retries = field(default_factory=Retries)  # they go with it, so that it can't bring every replica down
    told: list[Accepted | Finding] = field(default_factory=list)  # which a second replica would tell again
    started: bool = False
    route: "_Route | None" = None  # None while no replica is ready
    cached: int = 0  # how much of its prompt that replica was thought to have
    withdraw: Callable[[], None] = lambda: None

    @property
    def weight(self) -> int:
        return len(self.request.inputs) if isinstance(self.request, PoolingRequest) else 1


@dataclass(eq=False)
class _Route:
    number: int
    engine: EngineClient
    speed: float
    requests: dict[Routed, None] = field(default_factory=dict)  # in the order of their arrival
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)

    @property
    def is_ready(self) -> bool:
        return status_of(self.engine) == "ready"

    def load_with(self, weight: int) -> float:
        return (sum(each.weight for each in self.requests) + weight) / self.speed


class Dispatcher:
    """It is used under the lock that the replicas' clients share, and under which they deliver their events."""

    def __init__(self) -> None:
        self._routes: list[_Route] = []
        self._open: dict[Routed, None] = {}

    def add_replica(self, engine: EngineClient, speed: float) -> None:
        self._routes.append(_Route(len(self._routes), engine, speed))

    def request_counts(self) -> tuple[int, int]:
        started = sum(each.started for each in self._open)
        return started, len(self._open) - started

    def submit(self, routed: Routed) -> None:
        self._open[routed] = None
        self._dispatch(routed)

    def cancel(self, routed: Routed) -> None:
        self._open.pop(routed, None)
        self._withdraw(routed)

    def fail_all(self, failure: Failed) -> None:
        for routed in list(self._open):
            self.cancel(routed)
            routed.deliver(failure)

    def on_ready(self, number: int) -> None:
        """A replica has loaded, with an empty prefix cache."""
        route = self._routes[number]
        route.prefixes = PrefixIndex()
        for routed in [each for each in self._open if each.route is None]:
            self._dispatch(routed)
        self._relieve_others(route)

    def _dispatch(self, routed: Routed) -> None:
        if ready := [route for route in self._routes if route.is_ready]:
            loads = [route.load_with(routed.weight) for route in ready]
            self._send(routed, ready[choose(routed.blocks, [route.prefixes for route in ready], loads)])

    def _send(self, routed: Routed, route: _Route) -> None:
        routed.route, route.requests[routed] = route, None
        routed.cached, _ = route.prefixes.match(routed.blocks)
        route.prefixes.add(routed.blocks)
        routed.withdraw = route.engine.submit(routed.request, partial(self._on_event, routed, route), routed.retries)

    def _withdraw(self, routed: Routed) -> None:
        if route := routed.route:
            del route.requests[routed]
            routed.route = None
            routed.withdraw()

    def _on_event(self, routed: Routed, route: _Route, event: Event) -> None:
        if isinstance(event, TokenDelta):
            routed.deliver(event)
        elif isinstance(event, Failed) and not routed.started and (event.lost or event is route.engine.failure):
            self._withdraw(routed)
            self._dispatch(routed)
        elif isinstance(event, LastEvent):
            self.cancel(routed)
            routed.deliver(replace(event, replica=route.number) if isinstance(event, Finished) else event)
            self._relieve_others(route)
        elif event not in routed.told:
            routed.started |= isinstance(event, Started)
            if isinstance(event, Accepted | Finding) and not routed.started:
                routed.told.append(event)
            routed.deliver(event)

    def _relieve_others(self, free: _Route) -> None:
        """If nothing waits at this replica, it takes what has waited longest at those that are much busier.

        Answers differ in length, so queues that were even don't stay so.
        """
        if not free.is_ready or not all(each.started for each in free.requests):
            return
        for routed in [each for each in self._open if not each.started]:
            if routed.route is None or routed.route is free:
                continue
            there, here = routed.route.load_with(0), free.load_with(routed.weight)
            loses_nothing = (
                not free.requests and there > here and free.prefixes.match(routed.blocks)[0] >= routed.cached
            )
            if loses_nothing or is_much_busier(there, here):
                self._withdraw(routed)
                self._send(routed, free)
