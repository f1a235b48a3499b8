"""From a log to findings: clean it, parse it, match the rules, rank the causes. Nothing here imports torch."""

from spanwise.findings import Finding
from spanwise.logs.cleaning import clean_lines, readable
from spanwise.logs.parsing import parse
from spanwise.logs.ranking import rank
from spanwise.logs.sifting import sift


def explain(text: str | bytes) -> list[Finding]:
    """What a log says is wrong, likeliest first; nothing if it isn't recognised. Refuses empty or binary input."""
    return rank(parse(clean_lines(sift(readable(text)))))
