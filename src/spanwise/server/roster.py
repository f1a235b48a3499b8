"""The models that a server is running."""

from collections.abc import Iterator

from spanwise.engine.messages import Failed
from spanwise.findings import Finding, listing, refusal
from spanwise.server.service import Service


class Roster:
    def __init__(self) -> None:
        self._services: tuple[Service, ...] = ()  # replaced whole, so that a reader needs no lock

    def __iter__(self) -> Iterator[Service]:
        """With those that have failed."""
        return iter(self._services)

    def add(self, service: Service) -> None:
        self._services += (service,)

    def remove(self, service: Service) -> None:
        self._services = tuple(each for each in self._services if each is not service)
        service.engine.close(Failed((Finding("overloaded", f"{service.name} was stopped."),)))

    def find(self, name: str | None) -> Service:
        """By any name that only one model has. A request needs none while only one is running."""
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
        for service in self:
            service.engine.close()
