"""Loads the model that a request names, and unloads others to make room. Everything here runs in the event loop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from spanwise.findings import Finding, SpanwiseError, listing, refusal
from spanwise.server.errors import LaunchRefused
from spanwise.server.launching.catalog import Listing
from spanwise.server.launching.launcher import Launch, Launcher
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.launching.turns import Usage
from spanwise.server.served_model import MODEL_TYPES, ServedModel, wrong_type

_POLL = 0.02  # seconds
_REPLAN = 0.2  # seconds between looks for room, while the models in the way are in use


@dataclass(eq=False)
class _Wanted:
    """A launch that waits for room."""

    launch: Launch
    since: float = field(default_factory=time.monotonic)
    waiting: int = 0  # requests
    task: "asyncio.Task[Launch | None]" = field(init=False)


class OnDemand:
    def __init__(self, launcher: Launcher, max_waiting: int, tell: Callable[[str], None]) -> None:
        self._launcher, self._max_waiting, self._tell = launcher, max_waiting, tell
        self._wanted: dict[str, _Wanted] = {}  # by uid
        self._first_in_line = asyncio.Lock()  # which is fair

    async def uid_of(self, name: str | None) -> str:
        """The model that a name or an alias stands for. It never depends on what happens to be loaded on demand."""
        launches = dict(self._launcher.launches)
        if name in launches:
            return name
        listings = await asyncio.to_thread(self._launcher.catalog.listings)
        if name in listings:
            return name
        staying = {
            uid: each.served_model.names
            for uid, each in launches.items()
            if each.served_model and not (each.on_demand or each.failed)
        }
        for models in (staying, {uid: each.names for uid, each in listings.items()}):
            found = [uid for uid, names in models.items() if not name or name in names]
            if len(found) == 1:
                return found[0]
            if found:
                choices = listing(map(repr, found), 8)
                raise refusal("usage", "the request could mean more than one model.", f"ask for one of {choices}")
        choices = listing(map(repr, staying | listings), 8)
        message = f"there is no model {name[:200]!r} here." if name else "this server has no models."
        raise refusal("model-missing", message, f"ask for one of {choices}" if choices else "")

    async def lease(self, uid: str, model_type: str | None, held: ExitStack) -> ServedModel:
        """Wait until the model has loaded. It isn't unloaded before `held` is closed."""
        while (launch := self._admitting(uid)) is None:
            launch = await self._wait_for_room(uid, model_type)
            if launch and launch.failed:  # it isn't tried again for the same request
                break
        usage, served_model = launch.usage, launch.served_model
        if served_model is None:
            message = f"the model's launch has failed: {launch.refused[0].message}"
            raise SpanwiseError(Finding("overloaded", message, "launch it again, or dismiss it"), *launch.refused)
        usage.open_requests += 1
        usage.requests += 1
        held.callback(_release, usage)
        if served_model.status == "loading":
            self._require_queue_space(usage.open_requests)
        while served_model.status == "loading":
            await asyncio.sleep(_POLL)
        return served_model

    async def launch(self, uid: str, settings: LaunchSettings) -> None:
        """Launch by hand. Models that were loaded on demand give way as soon as their answers have ended."""
        listed = await asyncio.to_thread(self._launcher.catalog.listing, uid)
        await asyncio.shield(self._load(listed, _Wanted(Launch(settings), waiting=1)))

    async def unload_idle_models(self, seconds: float) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(min(seconds / 4, 1))
            async with self._first_in_line:
                for uid, launch in self._launcher.loaded_on_demand.items():
                    if launch.usage.idle_seconds(time.monotonic()) >= seconds:
                        await self._unload(uid, launch, f"after {seconds:g} idle seconds")

    def _admitting(self, uid: str) -> Launch | None:
        """The launch that decides a new request's fate, if there is one."""
        launch = self._launcher.launches.get(uid)
        return launch if launch and not launch.usage.is_draining and (launch.stays_down or not launch.failed) else None

    async def _wait_for_room(self, uid: str, model_type: str | None) -> Launch | None:
        """All the requests for one model share a place in the line, so that one load serves them."""
        listed = await asyncio.to_thread(self._launcher.catalog.listing, uid)
        if model_type and listed.task and MODEL_TYPES[listed.task] != model_type:
            raise wrong_type(listed.names[0], MODEL_TYPES[listed.task], model_type)
        if (wanted := self._wanted.get(uid)) is None or wanted.task.done():
            wanted = self._wanted[uid] = _Wanted(Launch(LaunchSettings(), on_demand=True))
            wanted.task = asyncio.create_task(self._load(listed, wanted))
            wanted.task.add_done_callback(lambda task: self._forget(uid, task))
        self._require_queue_space(wanted.waiting + 1)
        wanted.waiting += 1
        try:
            return await asyncio.shield(wanted.task)
        finally:
            wanted.waiting -= 1

    def _forget(self, uid: str, task: "asyncio.Task[Launch | None]") -> None:
        if not task.cancelled():
            task.exception()  # its requests may all have left
        if uid in self._wanted and self._wanted[uid].task is task:
            del self._wanted[uid]

    async def _load(self, listed: Listing, wanted: _Wanted) -> Launch | None:
        """Returns once its worker has started; or None, if it isn't needed any more."""
        launch = wanted.launch
        async with self._first_in_line:
            try:
                while wanted.waiting and not (launch.on_demand and self._admitting(listed.uid)):
                    order = self._in_order_of_unloading(wanted)
                    if not (in_the_way := await asyncio.to_thread(self._launcher.try_launch, listed, launch, order)):
                        return launch
                    await self._clear_the_way(in_the_way, wanted, listed.uid)
            except SpanwiseError as error:
                raise LaunchRefused(*error.findings) from None
            finally:
                for each in self._launcher.loaded_on_demand.values():
                    each.usage.is_draining = False
        return None

    def _in_order_of_unloading(self, wanted: _Wanted) -> list[str]:
        """The least recently used first, of those that can go now; then those that soon can."""
        now, usages = time.monotonic(), {uid: each.usage for uid, each in self._launcher.loaded_on_demand.items()}

        def rank(uid: str) -> tuple[bool, bool, bool, float]:
            usage = usages[uid]
            can_go = usage.can_unload(wanted.since, now)
            return not can_go, not usage.is_draining, usage.open_requests > 0, usage.last_used

        return sorted(usages, key=rank)

    async def _clear_the_way(self, uids: list[str], wanted: _Wanted, newcomer: str) -> None:
        """Unload these if they can all go. Otherwise those whose turn is over take no more requests, and it waits."""
        now, loaded = time.monotonic(), self._launcher.loaded_on_demand
        for uid, launch in loaded.items():
            is_over = not wanted.launch.on_demand or launch.usage.turn_is_over(wanted.since, now)
            launch.usage.is_draining = uid in uids and is_over
        leaving = {uid: loaded[uid] for uid in uids if uid in loaded}
        if not (wanted.waiting and all(each.usage.can_unload(wanted.since, now) for each in leaving.values())):
            await asyncio.sleep(_REPLAN)
            return
        for launch in leaving.values():
            launch.usage.is_draining = True
        for uid, launch in leaving.items():
            await self._unload(
                uid, launch, "to be launched by hand" if uid == newcomer else f"to make room for {newcomer}"
            )

    async def _unload(self, uid: str, launch: Launch, why: str) -> None:
        launch.usage.is_draining = True
        await asyncio.to_thread(self._launcher.unload, uid)
        self._tell(f"{uid} is unloaded, {why}.")

    def _require_queue_space(self, waiting: int) -> None:
        if waiting > self._max_waiting:
            message = f"the queue is full: {self._max_waiting} requests wait for the model to load."
            raise refusal("overloaded", message, "try again soon")


def _release(usage: Usage) -> None:
    usage.open_requests -= 1
    usage.last_used = time.monotonic()
