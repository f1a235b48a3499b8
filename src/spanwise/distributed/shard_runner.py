"""A follower's end of tensor parallelism: it makes rank 0's calls on its own shard, and decides nothing."""

import pickle
import select
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from spanwise import verify
from spanwise.distributed.lockstep import OutOfStep
from spanwise.distributed.rank_info import attributed_to
from spanwise.distributed.remote_cache import OWN_REPLACEMENTS, KeptByNumber, caches_in
from spanwise.distributed.shard_calls import Call, Peers, Reply, load_arguments
from spanwise.distributed.shard_model import connect_shard
from spanwise.distributed.transport import gone
from spanwise.findings import SpanwiseError
from spanwise.frontend.failures import failure_of
from spanwise.kernels.paged.entries import mask_maker
from spanwise.planning.plan import Plan
from spanwise.runtime.hooks import guarded
from spanwise.runtime.nan_tracker import NanReport
from spanwise.utils.scoped import patched, scoped_value
from spanwise.worker.cache.kv_cache import KVCache, Unbatchable
from spanwise.worker.cache.views import StepView, current_view
from spanwise.worker.graphs import pool
from spanwise.worker.graphs.recorder import Uncapturable
from spanwise.worker.long_context import restoring_rope
from spanwise.worker.model_runner import CallConvention, ModelRunner
from spanwise.worker.rank_group import RankGroup


class ShardRunner:
    def __init__(self, model: Any, plan: Plan, peers: Peers, name: str, debug: bool = False) -> None:
        """`name` is this rank's, for findings."""
        self._model, self._plan, self._name, self._debug = model, plan, name, debug
        self._lockstep, [self._connection] = peers.lockstep, peers.connections
        self._kept = KeptByNumber()
        self._made: list[Any] = []  # the caches in the last call's result
        self._incoming = select.poll()
        self._incoming.register(self._connection, select.POLLIN)
        connect_shard(model, self._lockstep, plan.device_map)

    @torch.inference_mode()
    def serve(self, timeout: float) -> None:
        """Answer the next call, if one comes within so many seconds."""
        if self._incoming.poll(timeout * 1000):
            try:
                self._connection.send_bytes(pickle.dumps(self._answer(self._connection.recv_bytes())))
            except (EOFError, OSError) as error:
                raise OutOfStep(gone("rank 0"), follows_a_loss=True) from error

    def _answer(self, data: bytes) -> Reply:
        try:
            call: Call = pickle.loads(data)
            self._kept |= {number: self._made[index] for index, number in call.adopted.items()}
            self._kept.release(call.released)
            self._made = []
            try:
                args = load_arguments(call.args, self._model.forward.device, self._kept.find)
            except Exception as error:  # with no room for its tensors, say. The others are waiting all the same
                self._lockstep.run(partial(_raise, error))
            return Reply(getattr(self, call.method)(*args))
        except Exception as error:
            if verify.is_fatal(error):
                raise
            return Reply(error=self._for_rank_0(error))

    def start_runner(self, convention: CallConvention, kv_cache: KVCache) -> None:
        self._runner = self._lockstep.run(
            partial(ModelRunner, self._model, convention, kv_cache, RankGroup(self._plan))
        )
        self._kept[OWN_REPLACEMENTS] = self._runner.replacements

    def rpc(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._lockstep.run(partial(function, self._plan, *args))

    def step(self, method: str, args: Any, is_ragged: bool, defers_masks: bool, is_replay: bool) -> bool:
        """Call one of the runner's methods. Returns whether that copied keys out of their pages.

        The graphs are kept in their pool, so that they end when rank 0 has the KV cache resized.
        """
        runner, graphs = self._runner, self._runner.kv_cache.graphs
        runner.is_ragged, runner.defers_masks = is_ragged, defers_masks
        with patched(runner, graphs=graphs.steps if graphs else {}):
            if method != "capture":
                self._lockstep.run(partial(getattr(runner, method), *args), is_replay)
            elif graphs is None:
                self._lockstep.run(partial(_raise, Uncapturable("they are blamed for a crash")))
            else:
                with verify.proving(pool.NAME, graphs.devices), patched(graphs, agree=self._lockstep.agree):
                    self._lockstep.run(partial(runner.capture, *args))
        return runner.kv_cache.has_gathered

    def call_module(self, name: str, args: Any, kwargs: dict[str, Any], view: StepView | None, maker: Any) -> None:
        """Its PyTorch hooks have run on rank 0."""

        def call() -> None:
            with (
                guarded(self._model.forward),
                NanReport().in_place_of_errors(),
                scoped_value(current_view, view),
                scoped_value(mask_maker, maker),
                # Only a sequence that is answered alone is long enough to change the RoPE, and it only grows.
                nullcontext() if view is not None else restoring_rope(self._model),
            ):
                result = self._model.get_submodule(name).forward(*args, **kwargs)
            self._made = [*caches_in(result)]
            if view is not None:
                view.end_step()

        self._lockstep.run(call)

    def _for_rank_0(self, error: Exception) -> Exception:
        """An exception that names this rank, and that rank 0 handles as it would the original."""
        for kind in (torch.cuda.OutOfMemoryError, Unbatchable, Uncapturable):
            if isinstance(error, kind):
                return kind(f"on {self._name}, {error}")
        return SpanwiseError(*attributed_to(failure_of(error, self._debug).findings, self._name))


def _raise(error: Exception) -> None:
    raise error
