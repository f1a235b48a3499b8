"""Rank 0's end of tensor parallelism: whatever it does with its shard, it has the followers do with theirs.

A step is the same call of each rank's `ModelRunner`, so each can replay a graph of its own. Outside a step, as in
`generate()` or a picture's prefill, the followers are given each call of the decoder and of the output layer.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from spanwise.distributed.lockstep import OutOfStep
from spanwise.distributed.remote_cache import RemoteCaches, keep_dynamic_caches
from spanwise.distributed.shard_calls import Call, Peers, Reply, dump_arguments
from spanwise.distributed.shard_model import connect_shard, entry_points
from spanwise.distributed.transport import gone
from spanwise.kernels.paged.entries import mask_maker
from spanwise.planning.plan import DeviceMap, Plan
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.override import Override
from spanwise.utils.scoped import patched
from spanwise.verify import is_fatal
from spanwise.worker.backends.padded import Rectangle
from spanwise.worker.cache.access import AttentionMetadata
from spanwise.worker.cache.views import current_view
from spanwise.worker.graphs.recorder import between_graphs
from spanwise.worker.model_runner import ModelRunner
from spanwise.worker.rank_group import RankGroup, Result
from spanwise.worker.step_graphs import Shape


class ShardGroup(RankGroup):
    """Each call returns once every rank has made it, or on GPUs has launched it, and raises if it failed on any."""

    def __init__(self, plan: Plan, peers: Peers, names: Sequence[str]) -> None:
        """`names` are the followers', for findings."""
        super().__init__(plan)
        self.shards = peers.lockstep.size
        self._lockstep, self._followers = peers.lockstep, dict(zip(names, peers.connections, strict=True))
        self._adopted: dict[int, int] = {}
        self._released: deque[int] = deque()  # the garbage collector adds to it, from any thread
        self._remote_caches = RemoteCaches(itertools.count(), self._released.append)

    def attach(self, model: Any, of_followers: DeviceMap) -> None:
        keep_dynamic_caches(model)
        connect_shard(model, self._lockstep, of_followers)
        for name, has_blocks in entry_points(model, of_followers).items():
            module = model.get_submodule(name)
            Override(module, "forward", partial(self._call_module, name, has_blocks, module.forward))

    def lead(self, runner: ModelRunner) -> None:
        self._call("start_runner", (runner.convention, runner.kv_cache), lambda: None)
        for method in (self._forward, self._forward_ragged, self._capture):
            name = method.__name__.removeprefix("_")
            Override(runner, name, partial(method, runner, getattr(runner, name)))

    def collective_rpc(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return self._call("rpc", (function, *args), partial(function, self.plan, *args))

    def _forward(
        self,
        runner: ModelRunner,
        own: Callable[..., Tensor],
        tokens: list[list[int]],
        metadata: AttentionMetadata,
        shifts: Any = None,
        nans: NanReport | None = None,
        shape: Shape | None = None,
    ) -> Tensor:
        work = partial(own, tokens, metadata, shifts, nans, shape)
        return self._step(runner, "forward", (tokens, metadata, shifts, None, shape), work, shape is not None)

    def _forward_ragged(
        self, runner: ModelRunner, own: Any, rectangles: Sequence[Rectangle], nans: NanReport | None = None
    ) -> list[Tensor]:
        return self._step(runner, "forward_ragged", (rectangles,), partial(own, rectangles, nans))

    def _capture(self, runner: ModelRunner, own: Callable[..., None], *args: Any) -> None:
        with patched(runner.kv_cache.graphs, agree=self._lockstep.agree):
            self._step(runner, "capture", args, partial(own, *args))

    def _step(
        self, runner: ModelRunner, method: str, args: Any, work: Callable[[], Result], is_replay: bool = False
    ) -> Result:
        step = method, args, runner.is_ragged, runner.defers_masks, is_replay
        result, *have_gathered = self._call("step", step, work, is_plain=True, is_replay=is_replay)
        runner.kv_cache.has_gathered |= any(have_gathered)
        return result

    def _call_module(self, name: str, has_blocks: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A drafter's graph may call the output layer. The followers have no such graph, so that stays outside it."""
        if self._lockstep.is_running:
            return forward(*args, **kwargs)
        view, maker = (current_view.get(), mask_maker.get()) if has_blocks else (None, None)

        def call() -> Any:
            result = self._call("call_module", (name, args, kwargs, view, maker), partial(forward, *args, **kwargs))[0]
            self._adopted = self._remote_caches.adopt(result)
            return result

        return between_graphs(call)

    def _call(
        self, method: str, args: Any, work: Callable[[], Any], is_plain: bool = False, is_replay: bool = False
    ) -> list[Any]:
        """Each rank's result. Rank 0's is that of `work`."""
        packed = pickle.dumps(args) if is_plain else dump_arguments(args, self._remote_caches.placeholder_for)
        released = [self._released.popleft() for _ in range(len(self._released))]
        data, self._adopted = pickle.dumps(Call(method, packed, self._adopted, released)), {}
        self._with_each(lambda connection: connection.send_bytes(data))
        try:
            result = self._lockstep.run(work, is_replay)
        except Exception as error:
            if not is_fatal(error):
                self._replies()
            raise
        replies = self._replies()
        if failure := next((reply.error for reply in replies if reply.error), None):
            del result  # which the traceback would keep
            raise failure
        return [result, *(reply.result for reply in replies)]

    def _replies(self) -> list[Reply]:
        return self._with_each(lambda connection: pickle.loads(connection.recv_bytes()))

    def _with_each(self, exchange: Callable[[Any], Result]) -> list[Result]:
        results = []
        for name, connection in self._followers.items():
            try:
                results.append(exchange(connection))
            except (EOFError, OSError) as error:
                raise OutOfStep(gone(name), follows_a_loss=True) from error
        return results
