"""A context overflow in the providers' own words, by which agents know to compact their history and try again."""

import re

_SIZES = re.compile(r"(?:takes \D*(?P<prompt>\d+) tokens.*)?the context holds (?P<context>\d+)")


def overflow_wording(message: str, is_anthropic: bool) -> str:
    """What goes before a `context-overflow` finding's message in an error."""
    if not (sizes := _SIZES.search(message.replace(",", ""))):
        return ""
    if not is_anthropic:
        return f"This model's maximum context length is {sizes['context']} tokens: "
    if not sizes["prompt"]:
        return "prompt is too long: "
    return f"prompt is too long: {sizes['prompt']} tokens > {sizes['context']} maximum: "
