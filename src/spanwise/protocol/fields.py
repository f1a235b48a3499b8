"""Turns a declared option into a field of a request's schema."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from spanwise.utils.options import Option


def field_type(option: Option) -> Any:
    """The type of its values in a request, with their limits."""
    if option.choices:
        return Literal[option.choices]
    low, high = option.http_bounds or option.bounds or (None, None)
    return Annotated[option.scalar_type, Field(ge=low, le=None if high == math.inf else high)]
