"""The models that a server is running."""

from collections.abc import Iterator

from spanwise.engine.events import Failed
from spanwise.findings import Finding, refusal
from spanwise.server.served_model import ServedModel


class ModelRegistry:
    def __init__(self) -> None:
        self._models: tuple[ServedModel, ...] = ()  # replaced whole, so that a reader needs no lock

    def __iter__(self) -> Iterator[ServedModel]:
        """Every model, including those that have failed."""
        return iter(self._models)

    def add(self, served_model: ServedModel) -> None:
        self._models += (served_model,)

    def remove(self, served_model: ServedModel) -> None:
        self._models = tuple(each for each in self._models if each is not served_model)
        served_model.close(Failed((Finding("model-stopped", f"{served_model.name} was stopped."),)))

    def find(self, name: str | None) -> ServedModel:
        """On a server of one model: that model, if the request gives one of its names or none."""
        [served_model] = self
        if name and name not in served_model.names:
            raise refusal("model-missing", f"there is no model {name[:200]!r} here.", f"ask for {served_model.name!r}")
        return served_model

    def close(self) -> None:
        for served_model in self:
            served_model.close()
