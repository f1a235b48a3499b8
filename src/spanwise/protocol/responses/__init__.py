"""The requests of OpenAI's Responses API, as chat completions. Nothing is stored between them."""

from spanwise.protocol.responses.request import ResponsesRequest

__all__ = ["ResponsesRequest"]
