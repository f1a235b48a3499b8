"""An engine in this process, which shows its fast paths and its graphs."""

import torch

from gpu.answers import Answer
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.findings import Finding
from spanwise.kernels.paged.ranked import kernels_for
from spanwise.llm_engine import LLMEngine
from spanwise.utils.scoped import patched
from spanwise.worker import fusion
from spanwise.worker.graphs import pool, sampling
from spanwise.worker.graphs.recorder import Program


def config_of(folder, **options):
    """`max_memory` leaves the card to the checks that run beside this one."""
    defaults = {"context": 256} | ({} if "device_map" in options else {"gpus": [0], "max_memory": "2GiB"})
    return EngineConfig.for_batching(str(folder), LoadOptions.of(**defaults | options), None)


def fast_paths_of(*devices):
    """Those that an engine with unquantized weights should have. The first device is the main one."""
    paged = {(kernel.name, str(device)) for device in devices for kernel in kernels_for(device)[:1]}
    return (
        paged
        | {(name, str(device)) for name in (pool.NAME, fusion.NAME) for device in devices}
        | {(sampling.NAME, str(devices[0]))}
    )


def fast_path_notes(events):
    return [event.message for event in events if isinstance(event, Finding) and event.cause == "fast-path"]


class WatchedEngine(LLMEngine):
    def __init__(self, folder, alter=lambda model: None, **options):
        """`alter` gets the model before the engine does."""
        self._alter, self.events = alter, []
        self.replayed = []  # each program that has run for a request
        super().__init__(config_of(folder, **options), self.events.append)
        self.info = self.load()
        assert self.worker.batching, self.events

    @property
    def replayed_steps(self):
        graphs = self.worker.batching.runner.graphs.values()
        steps = {id(step.program) for lanes in graphs for step in lanes}
        return [program for program in self.replayed if id(program) in steps]

    @torch.no_grad()
    def answer(self, requests):
        answers, run = [Answer(request, []) for request in requests], Program.__call__

        def noting(program, *inputs):
            self.replayed.append(program)
            return run(program, *inputs)

        for answer in answers:
            self.add_request(answer.request, answer.events.append)
        with patched(Program, __call__=noting):
            while self.busy:
                self.step()
        return answers

    def assert_fast(self, expected, answers):
        """These fast paths are in use, and the longest answer's decode steps were all replays."""
        assert expected <= self.info.fast_paths, fast_path_notes(self.events)
        assert len(self.replayed_steps) >= max(len(answer.logprobs) for answer in answers) - 1

    def _start_ranks(self, loader, model):
        self.plan = loader.plan
        self._alter(model)
        return super()._start_ranks(loader, model)
