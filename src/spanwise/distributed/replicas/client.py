"""Starts a model's replicas, and presents them as one engine. Nothing here imports torch."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import get_args

from spanwise.distributed.replicas.dispatcher import Dispatcher, Routed
from spanwise.distributed.replicas.routing import blocks_of
from spanwise.engine.client import CLOSED, EngineClient, Item, Siblings, status_of
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Event, Failed, Fingerprint, LoadingStep, ModelInfo, Progress
from spanwise.engine.request import AnyRequest, within_context
from spanwise.findings import Finding, SpanwiseError, findings_of, refusal
from spanwise.planning.plan import Replica
from spanwise.utils.subprocesses import ChildProcess, Start
from spanwise.utils.units import MiB, parse_size

DEALER = f"{__package__}.dealer"

RunReplica = Callable[[EngineConfig, Callable[[Finding], None], Start, Siblings], AbstractContextManager[EngineClient]]


class ReplicasClient:
    """A `ServingClient`. It has loaded once all the replicas have, and from then on is ready while any of them is.

    One lock is shared with the replicas' clients, so that a request can move between two while they deliver events.
    """

    def __init__(self, config: EngineConfig, notify: Callable[[Finding], None], start: Start, run: RunReplica) -> None:
        """`run` starts one replica, with all its ranks."""
        self._config, self._notify, self._start, self._run = config, notify, start, run
        self.replicas: Sequence[EngineClient] = ()  # once they have been dealt their GPUs
        self.model_info: ModelInfo | None = None
        self.failure: Failed | None = None  # set if one doesn't load at first, or when all have failed for good
        self.progress = Progress("planning")  # of the replica that is furthest behind
        self._on_progress: Callable[[Progress], None] = lambda progress: None
        self._ending: Failed | None = None  # what requests and waiters get, once it has failed or is closed
        self._told_while_loading: set[Finding] = set()
        self._down: dict[int, Finding] = {}  # by number, those that have failed for good
        self._dispatcher, self._dealer = Dispatcher(), ExitStack()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._to_stop: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # a replica's number, or None for all
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    @property
    def ready(self) -> bool:
        return bool(self.model_info) and any(status_of(each) == "ready" for each in self.replicas)

    @property
    def restarts(self) -> int:
        return sum(each.restarts for each in self.replicas)

    @property
    def notes(self) -> list[Finding]:
        """What all the replicas have to say is said once."""
        each_ones = [list(each.notes) for each in self.replicas]
        named = (
            note if all(note in others for others in each_ones) else _of_replica(number, note)
            for number, notes in enumerate(each_ones)
            for note in notes
        )
        return [*dict.fromkeys(named), *self._down.values()]

    def follow_progress(self, listener: Callable[[Progress], None]) -> None:
        with self._lock:
            self._on_progress = listener
            listener(self.progress)

    def wait_until_ready(self) -> ModelInfo:
        self._wait_for(lambda: self.model_info)
        assert self.model_info
        return self.model_info

    def wait_while_restarting(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ready or self._ending)

    def wait_for_fingerprint(self) -> Fingerprint:
        self._wait_for(lambda: self.replicas)
        try:
            return self.replicas[0].wait_for_fingerprint()
        except SpanwiseError as error:  # it may have been stopped because another failed
            raise SpanwiseError(*self.failure.findings if self.failure else error.findings) from None

    def wait_until_ended(self) -> None:
        self._supervisor.join()

    def submit(self, request: AnyRequest, deliver: Callable[[Event], None]) -> Callable[[], None]:
        """While no replica is ready, the request waits."""
        context = self.model_info.served_context if self.model_info else None
        routed = Routed(within_context(request, context), deliver, blocks_of(request))
        with self._lock:
            if self._ending:
                deliver(self._ending)
            else:
                self._dispatcher.submit(routed)

        def cancel() -> None:
            with self._lock:
                self._dispatcher.cancel(routed)

        return cancel

    def next_from(self, delivered: queue.SimpleQueue[Item]) -> Item:
        return delivered.get()

    def request_counts(self) -> tuple[int, int]:
        with self._lock:
            return self._dispatcher.request_counts()

    def close(self, error: Failed | None = None) -> None:
        self._end_with(error)
        self._dealer.close()
        self._supervisor.join()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._ending)
            if self._ending and not condition():
                raise SpanwiseError(*self._ending.findings)

    def _supervise(self) -> None:
        """Start the replicas. Then stop the other ranks of each that fails for good, and in the end all."""
        with ExitStack() as everything:
            stacks = [everything.enter_context(ExitStack()) for _ in range(self._config.options.replica_count)]
            try:
                self._start_all(self._config.replicas or self._deal(), stacks)
            except Exception as error:
                self._end_with(Failed(tuple(findings_of(error))))
            for number in iter(self._to_stop.get, None):
                stacks[number].close()

    def _deal(self) -> Sequence[Replica]:
        with self._dealer:
            with self._lock:
                if self._ending:
                    return ()
                dealer = ChildProcess(f"{DEALER}:main", self._config, start=self._start)
                self._dealer.callback(dealer.stop)
            try:
                answer = dealer.receive()
            except EOFError:
                raise refusal("worker-died", "the process that plans crashed.", "spanwise doctor may say why") from None
        if not isinstance(answer, SpanwiseError):
            [(_, answer)] = answer
        if isinstance(answer, SpanwiseError | Failed):
            raise SpanwiseError(*answer.findings)
        return tuple(answer)

    def _start_all(self, dealt: Sequence[Replica], stacks: Sequence[ExitStack]) -> None:
        with self._changed:
            if self._ending:
                return
            engines = []
            for number, (replica, stack) in enumerate(zip(dealt, stacks, strict=True)):
                config, notify = _config_of(self._config, replica), partial(self._on_finding, number)
                siblings = Siblings(self._lock, partial(self._on_change, number))
                engines.append(stack.enter_context(self._run(config, notify, self._start, siblings)))
                self._dispatcher.add_replica(engines[-1], replica.speed)
            self.replicas = tuple(engines)
            for engine in engines:
                engine.follow_progress(self._update_progress)
            self._changed.notify_all()

    def _on_finding(self, number: int, finding: Finding) -> None:
        """As they first load, the replicas say much the same, and name their GPUs where they don't."""
        with self._lock:
            if self._ending or (finding in self._told_while_loading and not self.model_info):
                return
            if not self.model_info:
                self._told_while_loading.add(finding)
            self._notify(_of_replica(number, finding) if self.model_info else finding)

    def _update_progress(self, _: Progress) -> None:
        loading = [each.progress for each in self.replicas if status_of(each) in ("loading", "restarting")]
        order = get_args(LoadingStep)
        behind = min(loading, key=lambda each: (order.index(each.step), each.loaded), default=self.progress)
        if behind != self.progress and behind.step != "starting":
            self.progress = behind
            self._on_progress(behind)

    def _on_change(self, number: int) -> None:
        """A replica has become ready, or has failed for good."""
        if self._ending:
            return
        if failure := self.replicas[number].failure:
            self._on_failure(number, failure)
        elif self.model_info:
            self.model_info = _in_common(self.replicas)
            self._notify(Finding("replicas", f"replica {number} is serving again.", severity="note"))
            self._dispatcher.on_ready(number)
        elif len({each.fingerprint for each in self.replicas if each.model_info}) > 1:
            message = f"the files of {self._config.model} changed while its replicas were loading."
            self._end_with(Failed((Finding("checkpoint-damaged", message, "start it again"),)))
        elif all(each.model_info for each in self.replicas):
            self.model_info = _in_common(self.replicas)
            self._dispatcher.on_ready(number)
        self._changed.notify_all()

    def _on_failure(self, number: int, failure: Failed) -> None:
        cause, left = failure.findings[0], sum(not each.failure for each in self.replicas)
        if not (self.model_info and left):
            self._end_with(replace(failure, findings=(_of_replica(number, cause), *failure.findings[1:])))
            return
        message = f"replica {number} stays down, which leaves {left} of {len(self.replicas)}: {cause.message}"
        self._down = self._down | {number: replace(cause, message=message, severity="warning")}
        self._notify(self._down[number])
        self._to_stop.put(number)

    def _end_with(self, failure: Failed | None) -> None:
        with self._changed:
            if not self._ending:
                self.failure, self._ending = failure, failure or CLOSED
                self._dispatcher.fail_all(self._ending)
                self._to_stop.put(None)
                self._changed.notify_all()


def _config_of(config: EngineConfig, replica: Replica) -> EngineConfig:
    """--host-cache is for all the replicas together."""
    count, options = config.options.replica_count, config.options.updated(replicas=None, **replica.options)
    if options.host_cache is not None and (size := parse_size(options.host_cache)):
        options = replace(options, host_cache=max(size // count, MiB))
    return replace(config, options=options, replicas=(), host_sharers=count)


def _in_common(replicas: Sequence[EngineClient]) -> ModelInfo:
    """What every replica can do."""
    infos = [each.model_info for each in replicas if each.model_info]
    dtypes, _, places = zip(*(info.placement.partition(" ") for info in infos), strict=True)
    return replace(
        infos[0],
        placement=f"{dtypes[0]} as {len(infos)} replicas ({'; '.join(dict.fromkeys(places))})",
        served_context=min(info.served_context for info in infos),
        max_images=min(info.max_images for info in infos),
        fast_paths=frozenset().union(*(info.fast_paths for info in infos)),
        replicas=len(infos),
    )


def _of_replica(number: int, finding: Finding) -> Finding:
    return replace(finding, message=f"replica {number}: {finding.message}")
