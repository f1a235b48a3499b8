"""What `serve` and `batch` share: an engine that has many requests at once."""

from dataclasses import replace
from typing import Annotated

from spanwise.cli.flags import flag
from spanwise.engine.supervisor import Job
from spanwise.engine.templates import Template
from spanwise.findings import refusal
from spanwise.options import Options

HangTimeout = Annotated[
    float, flag("Engine", "Replace a worker whose step takes longer. Default: 300.", metavar="SECONDS")
]
_CONTEXTS, _IMAGES = 16, 4


def busy_job(model: str, options: Options, template: Template | None, hang_timeout: float, debug: bool) -> Job:
    if not hang_timeout >= 2:
        raise refusal("usage", f"--hang-timeout must be at least 2 seconds, not {hang_timeout:g}.")
    options = replace(options, images=_IMAGES) if options.images is None else options
    return Job(model, options, template, contexts=max(_CONTEXTS, options.batch), hang_timeout=hang_timeout, debug=debug)
