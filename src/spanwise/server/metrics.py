"""What /metrics reports."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from spanwise.engine.client import EngineClient
from spanwise.engine.events import Finished

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        self.registry = registry = CollectorRegistry()
        self.answers = Counter("spanwise_answers", "Answers, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("spanwise_tokens", "Tokens of finished answers.", ["kind"], registry=registry)
        self.first_token = Histogram(
            "spanwise_first_token_seconds", "From a request to its first text.", buckets=_SECONDS, registry=registry
        )
        self._acceptance = {  # as vLLM and llama.cpp name them
            field: Counter(f"spanwise_spec_decode_num_{field}", meaning, registry=registry)
            for field, meaning in (
                ("drafts", "Drafts that were verified for finished answers."),
                ("draft_tokens", "The tokens of those drafts."),
                ("accepted_tokens", "The draft tokens that were accepted."),
            )
        }
        for name, meaning, read in (
            ("ready", "1 while the model is loaded.", lambda: engine.ready),
            ("running", "Answers in flight.", lambda: engine.request_counts()[0]),
            ("waiting", "Answers that wait for their turn.", lambda: engine.request_counts()[1]),
            ("worker_restarts", "Times that the model's process was replaced.", lambda: engine.restarts),
        ):
            Gauge(f"spanwise_{name}", meaning, registry=registry).set_function(read)

    def count(self, answer: Finished) -> None:
        self.answers.labels("finished").inc()
        for kind, count in (
            ("prompt", answer.prompt_tokens),
            ("reused", answer.cached_tokens),
            ("new", answer.new_tokens),
        ):
            self._tokens.labels(kind).inc(count)
        for field, count in asdict(answer.acceptance).items():
            self._acceptance[field].inc(count)


class ByModel(Collector):
    """Several models' metrics together, with a `model` label."""

    def __init__(self, registries: Mapping[str, CollectorRegistry]) -> None:
        self._registries = registries

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for model, registry in self._registries.items():
            for metric in registry.collect():
                family = merged.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [each._replace(labels=each.labels | {"model": model}) for each in metric.samples]
        return merged.values()
