"""The requests of Anthropic's Messages API, as chat completions."""

from spanwise.protocol.anthropic.request import MessagesRequest

__all__ = ["MessagesRequest"]
