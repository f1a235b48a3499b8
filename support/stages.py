"""Runs a checkpoint as a pipeline whose ranks are threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

from spanwise.config import LoadOptions
from spanwise.distributed.cache_check import check_cache_across_stages
from spanwise.distributed.executor import PipelineGroup
from spanwise.distributed.serialization import pack, unpack
from spanwise.distributed.stage import Stage
from spanwise.frontend.failures import failure_of
from spanwise.hardware.gpus import Gpu
from spanwise.planning.pipeline import CPU, merge_ranks, plan_for_rank
from spanwise.runtime.loader import Loader
from spanwise.worker.speculation.speculator import Speculation
from spanwise.worker.step_tracer import StepTracer
from support.engines import CONTEXT, TinyEngine


class InStages(TinyEngine):
    """A checkpoint in stages, each of which has one of `gpus`, or by default the CPU."""

    def __init__(self, folder, stages=3, gpus=None, example=None, picture=None, **options):
        gpus_by_rank = [[gpu] for gpu in gpus or [Gpu(CPU, "CPU", (8, 0), 2**33, 2**33)] * stages]
        options, machine = LoadOptions.of(**{"gpus": "all", "context": CONTEXT} | options), merge_ranks(gpus_by_rank)
        whole = Loader.for_gpus(Loader.read(folder, options), machine, engine=StepTracer)
        whole.check()
        self.plan = whole.plan
        first, *parts = (plan_for_rank(whole.plan, gpus_by_rank, rank) for rank in range(len(gpus_by_rank)))
        self.others = [Loader.for_plan(Loader.read(folder, options), machine, part).load() for part in parts]
        self.stages = [Stage(model, part) for model, part in zip(self.others, parts, strict=True)]
        loader = Loader(whole.checkpoint, first, whole.needs)
        model, thread = loader.load(), ThreadPoolExecutor(1)
        self.ranks = PipelineGroup(
            first, len(gpus_by_rank), lambda microbatch: thread.submit(self._run_followers, microbatch)
        )
        self.ranks.whole_prompts = whole.whole_prompts
        self.ranks.attach(model, whole.needs.stack_names)
        check_cache_across_stages(model, example or {}, whole.checkpoint.name, first.context)
        speculation = Speculation.planned(loader, model, print)
        super().__init__(
            model, self.ranks, example, speculation=speculation, host_cache=options.host_cache, picture=picture
        )

    @torch.inference_mode()
    def _run_followers(self, microbatch):
        for stage in self.stages:
            microbatch = unpack(pack(microbatch))
            try:
                stage.serve(microbatch)
            except Exception as error:
                microbatch.failure = failure_of(error, debug=False).findings
        self.ranks.on_returned(unpack(pack(microbatch)))
