"""What a client may choose for a launch. Nothing here names a file or runs code: that is for the operator's flags."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from spanwise.engine.templates import BUILT_IN
from spanwise.options import Options


class Settings(BaseModel):
    """A setting that is left out is the operator's."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    gpus: Annotated[list[int], Field(min_length=1, max_length=64)] | Literal["all"] | None = None
    context: int | None = Field(None, ge=1, le=1 << 24)
    batch: int = Field(1, ge=1, le=64)
    images: int | None = Field(None, ge=0, le=64)
    quantize: Literal["8bit", "4bit"] | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    offload: bool = False
    chat_template: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _leave_code_to_the_operator(cls, given: Any) -> Any:
        if isinstance(given, dict) and "trust_remote_code" in given:
            raise ValueError("trust_remote_code can't be set over HTTP; the operator passes --trust-remote-code")
        return given

    @field_validator("chat_template")
    @classmethod
    def _is_built_in(cls, name: str | None) -> str | None:
        if name is not None and name not in BUILT_IN:
            raise ValueError(f"use one of {', '.join(BUILT_IN)}")
        return name

    @property
    def chosen(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def over(self, options: Options) -> Options:
        return replace(options, **self.model_dump(exclude_unset=True, exclude={"chat_template"}))
