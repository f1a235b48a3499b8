"""Runs a checkpoint with tensor parallelism: rank 0 in this process, and the followers as forks of it.

A fork has done its imports, and is in the same simulation. It also has whatever the caller has patched before.
"""

import gc
import multiprocessing
import os
import traceback
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
import torch.distributed as dist

from spanwise.config import LoadOptions
from spanwise.distributed.cache_check import check_cache_across_stages
from spanwise.distributed.lockstep import OutOfStep
from spanwise.distributed.shard_calls import connect_peers
from spanwise.distributed.shard_group import ShardGroup
from spanwise.distributed.shard_runner import ShardRunner
from spanwise.hardware.gpus import describe_gpus
from spanwise.llm_engine import plan_engine
from spanwise.planning.tensor_parallel import plan_of_rank, unshardable
from spanwise.runtime.loader import Loader
from spanwise.utils.subprocesses import die_with_parent
from spanwise.worker.rank_group import rpc
from spanwise.worker.speculation.speculator import Speculation
from support.engines import TinyEngine, context_for

_KEY = b"for tests"
_PATIENCE = 3600  # seconds for the proof of NCCL, which a busy machine must not fail
own = SimpleNamespace()  # this process's `rank` and `model`, and a follower's `runner`


class InShards(TinyEngine):
    """On the GPUs that the planner chooses, or with none on the CPU. Close it, or use it in a `with`.

    `plan` is the whole plan, with each rank's shard. `prepare(rank, model)` is called on each rank once it has loaded.
    A follower that is lost raises `RuntimeError` while this starts, and `OutOfStep` later.
    """

    def __init__(self, folder, ranks=2, example=None, picture=None, contexts=4, prepare=None, **options):
        context = options.get("context") or context_for(folder)
        options = LoadOptions.of(**options | {"context": context, "tensor_parallel": ranks})
        whole = plan_engine(folder, options)
        whole.check()
        self.plan, self._prepare, self._folder = whole.plan, prepare, TemporaryDirectory()
        plans = [plan_of_rank(whole.plan, rank) for rank in range(ranks)]
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork, and idle ones would spin against other ranks
        fork = multiprocessing.get_context("fork").Process
        self.followers = [
            fork(target=self._follow, args=(whole.checkpoint, plans[rank], rank), daemon=True)
            for rank in range(1, ranks)
        ]
        for follower in self.followers:
            follower.start()
        try:
            loader = replace(whole, plan=plans[0])
            self.peers, model = self._load(loader, 0)
            self.ranks = ShardGroup(loader.plan, self.peers, [f"rank {rank}" for rank in range(1, ranks)])
            self.ranks.whole_prompts = whole.whole_prompts
            self.ranks.attach(model, plans[1].device_map)
            speculation = Speculation.planned(loader, model, print)
            super().__init__(model, self.ranks, example, contexts, speculation, options.host_cache, picture)
            if not self.batching:
                check_cache_across_stages(model, example or {}, whole.checkpoint.name, loader.plan.context, unshardable)
        except BaseException as error:
            self.close()
            if isinstance(error, OutOfStep):
                raise RuntimeError(error.finding.message) from error
            raise

    def on_each(self, function, *args):
        """Each rank's result of `function(rank, model, *args)`, which must be defined at the top of a module."""
        return self.ranks.collective_rpc(_with_own_model, function, *args)

    def close(self):
        for follower in self.followers:
            follower.kill()
            follower.join()
        torch.set_num_threads(self._threads)
        self._folder.cleanup()
        vars(own).clear()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _load(self, loader, rank):
        store = dist.FileStore(f"{self._folder.name}/store", -1)
        peers = connect_peers(store, _KEY, rank, len(self.plan.ranks), loader.plan, _PATIENCE)
        model = loader.load(generates=True)
        own.rank, own.model = rank, model
        if self._prepare:
            self._prepare(rank, model)
        return peers, model

    def _follow(self, checkpoint, plan, rank):
        die_with_parent()
        gc.freeze()
        try:
            with torch.no_grad(), suppress(OutOfStep):
                peers, model = self._load(Loader.for_plan(checkpoint, describe_gpus(), plan), rank)
                own.runner = ShardRunner(model, plan, peers, f"rank {rank}", debug="SHARDS_DEBUG" in os.environ)
                while True:
                    own.runner.serve(60)
        except BaseException:
            traceback.print_exc()
        os._exit(1)


@rpc
def _with_own_model(plan, function, *args):
    return function(own.rank, own.model, *args)
