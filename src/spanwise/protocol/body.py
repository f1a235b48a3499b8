"""What the bodies of all requests have in common: a parameter is honoured, harmless, or refused by name."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from spanwise.findings import Finding, SpanwiseError
from spanwise.protocol.limits import check_count, check_nesting, count_at

# They are about accounts, storage or speed, and change nothing about the answer.
_HARMLESS = {
    *("user", "metadata", "client_metadata", "safety_identifier", "request_id"),
    *("store", "service_tier", "inference_geo", "speed", "prediction", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "cache_control"),
}
_WITH_TOKEN_IDS = ("prompt", "input", "tokens")


class UnsupportedParameter(SpanwiseError):
    def __init__(self, name: str, why: str = "isn't supported") -> None:
        super().__init__(Finding("usage", f"the parameter {name} {why}."))
        self.name = name


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Unsupported parameters, with the values at which they ask for nothing and so are accepted.
    NEUTRAL_VALUES: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # For the limits on counts, the paths at which the request has such things.
    COUNTED: ClassVar[dict[str, tuple[str, ...]]] = {}

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_too_much(cls, given: Any) -> Any:
        for what, paths in cls.COUNTED.items():
            check_count(what, sum(count_at(given, path) for path in paths))
        fields = given if isinstance(given, dict) else {}
        sizes = {name: check_nesting(value, name[:100]) for name, value in fields.items()}
        others = (size for name, size in sizes.items() if name not in _WITH_TOKEN_IDS)
        check_count("JSON values beside its prompt or input", sum(others))
        return cls._in_own_spelling(given) if fields else given

    @classmethod
    def _in_own_spelling(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The body with other servers' names for its parameters translated."""
        return fields

    def _asks_for_nothing(self, name: str, value: Any) -> bool:
        return value is None or name in _HARMLESS or value in self.NEUTRAL_VALUES.get(name, ())

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "Body":
        for name, value in (self.model_extra or {}).items():
            if not self._asks_for_nothing(name, value):
                raise UnsupportedParameter(name[:100])
        return self
