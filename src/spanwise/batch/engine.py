"""`spanwise.Engine`: what `spanwise batch` does, for a script."""

import gc
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from spanwise.batch.in_process import InProcessClient
from spanwise.batch.provenance import provenance_of, settings_of
from spanwise.batch.python_rows import checked_settings, row_from, split_settings
from spanwise.batch.requests import note_on_columns
from spanwise.batch.results import record_of
from spanwise.batch.runner import outcomes
from spanwise.config import LoadOptions, SamplingParams
from spanwise.distributed.launch import running_engine
from spanwise.engine.client import Client
from spanwise.engine.config import BATCHING_IMAGES, EngineConfig
from spanwise.findings import Finding, refusal
from spanwise.frontend.templates import find_template

_log = logging.getLogger("spanwise")


class Engine:
    """Answers many prompts in batches, in this process. It takes the options of `spanwise.load`.

    `chat_template` is the name of a built-in template, or a file. With `tensor_parallel` or `replicas`, the model runs
    in child processes.
    """

    def __init__(
        self, name_or_path: str | os.PathLike[str], *, chat_template: str | None = None, **options: Any
    ) -> None:
        template = find_template(os.fspath(chat_template)) if chat_template else None
        load_options = LoadOptions.of(**{"images": BATCHING_IMAGES} | options)
        self._config = EngineConfig.for_batching(os.fspath(name_or_path), load_options, template)
        self._client: Client | None
        with ExitStack() as stack:
            self._client, self._fingerprint = _start(self._config, stack)
            self._resources = stack.pop_all()
        if not isinstance(self._client, InProcessClient):  # which is freed with this object
            # In a thread of its own, since the collector may run in one that closing waits for.
            weakref.finalize(self, threading.Thread(target=self._resources.close).start).atexit = False
        self._one_call_at_a_time = threading.Lock()
        self._notes: set[Finding] = set()  # those that have been logged

    def generate(self, rows: Iterable[str | Mapping[str, Any]], **settings: Any) -> list[dict[str, Any]]:
        """The result of each row, in their order. A row that fails has an `error`, and doesn't stop the others.

        A row is a prompt or a row of `spanwise batch`. `settings` are for the rows that don't have their own.
        """
        if isinstance(rows, str | Mapping):
            raise refusal("usage", "generate takes several rows, not one.", "put it in a list")
        if hasattr(rows, "columns"):  # going through a data frame gives its columns
            raise refusal("usage", "generate takes rows, not a data frame.", 'give frame.to_dict("records")')
        with self._one_call_at_a_time:
            if self._client is None:
                raise refusal("usage", "this engine is closed.")
            settings = checked_settings(settings, self._client.wait_until_ready())
            given = [row_from(number, row, {}) for number, row in enumerate(rows, 1)]
            if (note := note_on_columns(row.fields for row in given)) and note not in self._notes:
                self._notes.add(note)
                _log.warning(note)
            defaults, for_rows = split_settings(settings)
            numbered = [row if row.problem else row_from(row.line, row.fields, for_rows) for row in given]
            provenance = provenance_of(
                self._config, self._fingerprint, settings_of(self._config, SamplingParams()) | settings
            )
            with closing(outcomes(self._client, numbered, defaults, Path())) as answers:
                records = [record_of(row, outcome | deepcopy(provenance)) for row, outcome in answers]
        return sorted(records, key=lambda record: record["line"])

    def close(self) -> None:
        """Free the model and its KV cache."""
        with self._one_call_at_a_time:
            self._resources.close()
            self._client = None
        gc.collect()  # a placed model and its hooks refer to each other

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _start(config: EngineConfig, stack: ExitStack) -> tuple[Client, str]:
    """Load the model, until `stack` is closed. Returns its client and its fingerprint."""
    if config.options.shard_count == config.options.replica_count == 1:
        own = stack.enter_context(closing(InProcessClient(config, _log.warning)))
        return own, own.fingerprint
    children = stack.enter_context(running_engine(replace(config, reports_fingerprint=True), _log.warning))
    children.wait_until_ready()
    return children, children.wait_for_fingerprint().digest
