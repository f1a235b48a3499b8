"""Runs a benchmark's sides without their child processes."""

import pkgutil

from spanwise.diagnostics.bench.isolation import Isolation, Outcome
from spanwise.diagnostics.bench.job import Stage
from spanwise.findings import SpanwiseError


class InThisProcess(Isolation):
    def run(self, title, function, *args):
        outcome = Outcome()
        try:
            pkgutil.resolve_name(function)(outcome.messages.append, None, *args)
        except SpanwiseError as error:
            outcome.failure, outcome.stage = tuple(error.findings), outcome.last(Stage)
        return outcome
