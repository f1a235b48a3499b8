"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from spanwise.engine.messages import Finished
from spanwise.engine.supervisor import Engine

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self.answers = Counter("spanwise_answers", "Answers, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("spanwise_tokens", "Tokens of finished answers.", ["kind"], registry=registry)
        self.first_token = Histogram(
            "spanwise_first_token_seconds", "From a request to its first text.", buckets=_SECONDS, registry=registry
        )
        for name, meaning, read in (
            ("ready", "1 while the model is loaded.", lambda: engine.ready),
            ("running", "Answers in flight.", lambda: engine.load()[0]),
            ("waiting", "Answers that wait for their turn.", lambda: engine.load()[1]),
            ("worker_restarts", "Times that the model's process was replaced.", lambda: engine.restarts),
        ):
            Gauge(f"spanwise_{name}", meaning, registry=registry).set_function(read)

    def count(self, answer: Finished) -> None:
        self.answers.labels("finished").inc()
        for kind, count in (
            ("prompt", answer.prompt_tokens),
            ("reused", answer.reused_tokens),
            ("new", answer.new_tokens),
        ):
            self._tokens.labels(kind).inc(count)
