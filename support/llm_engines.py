"""Runs requests through a whole engine in this process: the front end, the scheduler and the worker."""

from dataclasses import dataclass, field

from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Failed, Finished, TokenDelta
from spanwise.llm_engine import LLMEngine
from spanwise.utils.scoped import patched
from spanwise.worker import worker
from spanwise.worker.cache.kv_cache import Unbatchable


@dataclass
class Answer:
    events: list = field(default_factory=list)
    tokens: list = field(default_factory=list)

    @property
    def ending(self):
        return next((event for event in self.events if isinstance(event, Finished | Failed)), None)

    @property
    def deltas(self):
        return [event for event in self.events if isinstance(event, TokenDelta)]

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def logprobs(self):
        return [delta.logprob.logprob for delta in self.deltas if delta.logprob]


def started(folder, notify=lambda event: None, **options):
    options = {"context": 64} | (options if "gpus" in options else {"device_map": "cpu"} | options)
    engine = LLMEngine(EngineConfig.for_batching(folder, LoadOptions.of(**options), None), notify)
    engine.load()
    return engine


def without_batching():
    """An engine that is loaded within this answers with `generate()`."""

    def refuse(*arguments):
        raise Unbatchable("it is told so")

    return patched(worker, start_batching=refuse)


def answers_to(engine, requests):
    """Each request must have a `SamplingParams` of its own, by which its tokens are found."""
    answers, take = {id(request.sampling): Answer() for request in requests}, engine.frontend.take
    assert len(answers) == len(requests)

    def noting(output):
        params = engine.worker.requests[output.id].generation.params
        answers[id(params)].tokens += [sample.token for sample in output.samples]
        take(output)

    for request in requests:
        engine.add_request(request, answers[id(request.sampling)].events.append)
    with patched(engine.frontend, take=noting):
        while not all(answer.ending for answer in answers.values()) or engine.busy:  # a grammar may be compiling
            engine.step()
    return list(answers.values())
