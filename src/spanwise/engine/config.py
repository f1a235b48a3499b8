"""The settings of one engine, and its place in a pipeline. Nothing here imports torch."""

import os
from dataclasses import dataclass, field
from math import inf
from typing import Annotated

from spanwise.config import LoadOptions
from spanwise.engine.events import FastPaths
from spanwise.findings import refusal
from spanwise.planning.plan import Replica
from spanwise.utils.options import Option, options_of

RANK_TIMEOUT = 15.0  # seconds after which a rank that has said nothing counts as lost


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    local_number: int  # among the ranks of its machine
    local_count: int
    store: str | tuple[str, int]  # where the ranks meet: a file, or a host and a port
    store_is_torchruns: bool = False  # otherwise rank 0's worker keeps it
    secret: str = field(default="", repr=False)  # which every rank must prove that it has

    @property
    def spans_machines(self) -> bool:
        return self.local_count < self.count

    @classmethod
    def from_torchrun(cls) -> "Rank | None":
        """This process's rank, or None unless torchrun has started several."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        try:
            numbers = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
            store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        except (KeyError, ValueError) as error:
            raise refusal("usage", f"torchrun's variables are incomplete: {error}.") from error
        number, count, local_number, local_count = numbers
        shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return cls(number, count, local_number, local_count, store, shared)


BATCHING_IMAGES = 4  # in one prompt, unless the options say otherwise
_BATCHING_CONTEXTS = 16


@dataclass(frozen=True)
class Template:
    jinja: str
    stop: tuple[str, ...] = ()
    # The built-in ones leave the tokens that open and close a prompt to the tokenizer, as their models were trained.
    add_special_tokens: bool = False


@dataclass(frozen=True)
class EngineConfig:
    model: str
    options: LoadOptions
    template: Template | None = None
    needs_template: bool = False  # refuse a model that has no chat template, before loading it
    needs_images: bool = False  # likewise a model that takes no pictures
    kv_cache_contexts: int = 1  # how many sequences of the full context the KV cache should hold, if memory allows
    hang_timeout: Annotated[
        float | None, Option("Replace a worker whose step takes longer.", metavar="SECONDS", bounds=(2, inf))
    ] = None
    stages: Annotated[
        int, Option("Run the model as a pipeline of N processes, which work at once.", metavar="N", bounds=(1, 64))
    ] = 1
    reports_fingerprint: bool = False  # the worker identifies the model's files before it loads them
    debug: bool = False
    worker: str = "spanwise.engine_process:main"  # the function that the worker process runs
    rank: Rank | None = None  # for one stage of a pipeline
    only_local_findings: bool = False  # report only what rank 0 can't know, since the two share a terminal
    restarted: bool = False  # an earlier worker has loaded the model
    barred: FastPaths = frozenset()  # the fast paths that are blamed for an earlier worker's crash
    is_serving: bool = False  # requests come at any time, and of any kind
    replicas: tuple[Replica, ...] = ()  # as a plan has dealt them their GPUs. Otherwise that is done at the start
    host_sharers: int = 1  # the replicas, this one among them, that share the host's processor and memory

    def __post_init__(self) -> None:
        clashes = {
            "--offload": self.options.offload,
            "a --device-map other than cpu": self.options.device_map not in (None, "cpu"),
        }
        if (self.rank or self.stages > 1) and (given := next(filter(clashes.get, clashes), None)):
            raise refusal("usage", f"a pipeline can't be run with {given}.")
        if self.rank and self.options.replica_count > 1:
            raise refusal("usage", "a pipeline under torchrun can't be run with --replicas.", "start it with --stages")
        if self.stages > 1 and self.options.shard_count > 1:
            raise refusal("usage", "--stages and --tensor-parallel don't combine.", "leave one of them out")

    @classmethod
    def for_batching(cls, model: str, options: LoadOptions, template: Template | None) -> "EngineConfig":
        return cls(model, options, template, kv_cache_contexts=max(_BATCHING_CONTEXTS, options.batch))


ENGINE_OPTIONS = options_of(EngineConfig)
