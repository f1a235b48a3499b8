"""What /metrics reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from spanwise.engine.client import ServingClient, status_of
from spanwise.engine.events import Finished

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_GAUGES: dict[str, tuple[str, Callable[[ServingClient], float]]] = {  # of the model, and of each replica
    "ready": ("1 while the model is loaded.", lambda engine: status_of(engine) == "ready"),
    "running": ("Answers in flight.", lambda engine: engine.request_counts()[0]),
    "waiting": ("Answers that wait for their turn.", lambda engine: engine.request_counts()[1]),
    "worker_restarts": ("Times that the model's process was replaced.", lambda engine: engine.restarts),
}


class Metrics:
    def __init__(self, engine: ServingClient) -> None:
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
        self._by_replica = Counter("spanwise_replica_answers", "Finished answers.", ["replica"], registry=registry)
        registry.register(_Gauges(engine))

    def count(self, answer: Finished) -> None:
        self.answers.labels("finished").inc()
        if answer.replica is not None:
            self._by_replica.labels(answer.replica).inc()
        for kind, count in (
            ("prompt", answer.prompt_tokens),
            ("reused", answer.cached_tokens),
            ("new", answer.new_tokens),
        ):
            self._tokens.labels(kind).inc(count)
        for field, count in asdict(answer.acceptance).items():
            self._acceptance[field].inc(count)


class _Gauges(Collector):
    def __init__(self, engine: ServingClient) -> None:
        self._engine = engine

    def collect(self) -> Iterable[Metric]:
        for name, (meaning, read) in _GAUGES.items():
            yield GaugeMetricFamily(f"spanwise_{name}", meaning, float(read(self._engine)))
            if replicas := self._engine.replicas:
                family = GaugeMetricFamily(f"spanwise_replica_{name}", meaning, labels=["replica"])
                for number, replica in enumerate(replicas):
                    family.add_metric([str(number)], float(read(replica)))
                yield family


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
