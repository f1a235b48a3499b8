"""Engines in worker processes: the functions that those run, and the asking of a client."""

import queue

import torch

from gpu.answers import Answer
from spanwise.distributed import worker as rank_worker
from spanwise.engine.events import Failed, Finished
from spanwise.engine_process import EngineProcess, worker_process
from spanwise.findings import Finding
from spanwise.llm_engine import LLMEngine
from spanwise.utils.scoped import patched
from spanwise.worker.step_graphs import StepProgram

FATAL_SEED = 13
REPLAYED = Finding("stages", "a step was replayed.", severity="note")


def answers_from(client, requests):
    answers, delivered = [Answer(request, []) for request in requests], queue.SimpleQueue()
    for answer in answers:
        client.submit(answer.request, lambda event, answer=answer: delivered.put((answer, event)))
    while not all(answer.events and isinstance(answer.events[-1], Finished | Failed) for answer in answers):
        answer, event = delivered.get()
        answer.events.append(event)
    return answers


class _Tripping(LLMEngine):
    def step(self):
        states = list(self.worker.requests.values())
        # A GPU reports this only during the step.
        if any(state.generation.params.seed == FATAL_SEED and state.num_generated >= 2 for state in states):
            torch.zeros(1, device="cuda:0")[torch.ones(2, dtype=torch.long, device="cuda:0")]
        super().step()


def tripping(channel, config):
    """A few tokens into an answer with `FATAL_SEED`, it gives the GPU an index that is out of range."""
    with worker_process(channel, config):
        EngineProcess(channel, config, _Tripping).run()


def rank_that_tells_of_replays(channel, config):
    run = StepProgram.__call__

    def telling(program, *inputs):
        channel.send([(None, REPLAYED)])
        return run(program, *inputs)

    with patched(StepProgram, __call__=telling):
        rank_worker.main(channel, config)
