"""The models that a server is running."""

from collections.abc import Iterator

from spanwise.engine.events import Failed
from spanwise.findings import Finding, listing, refusal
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
        served_model.engine.close(Failed((Finding("model-stopped", f"{served_model.name} was stopped."),)))

    def find(self, name: str | None) -> ServedModel:
        """The model that has this name or alias. With no name, the only one that is running."""
        running = [each for each in self if each.status != "failed"] or list(self)
        named = [each for each in self if each.name == name] or [each for each in self if name in each.names]
        found = named if name else running
        if len(found) == 1:
            return found[0]
        choices = listing((repr(each.name) for each in found or running), 8)
        if found:
            raise refusal("usage", "the request could mean more than one model.", f"ask for one of {choices}")
        message = f"there is no model {name!r} here." if name else "no model is running."
        raise refusal("model-missing", message, f"ask for {choices}" if choices else "launch one on the page at /")

    def close(self) -> None:
        for served_model in self:
            served_model.engine.close()
