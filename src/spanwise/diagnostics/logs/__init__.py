"""From a log to findings: clean it, parse it, match the rules, rank the causes. Nothing here imports torch."""

from spanwise.diagnostics.logs.cleaning import clean_lines, readable
from spanwise.diagnostics.logs.parsing import parse
from spanwise.diagnostics.logs.ranking import rank
from spanwise.diagnostics.logs.sifting import sift
from spanwise.findings import Finding


def explain(text: str | bytes) -> list[Finding]:
    """What a log says is wrong, likeliest first; nothing if it isn't recognised. Refuses empty or binary input."""
    return rank(parse(clean_lines(sift(readable(text)))))
