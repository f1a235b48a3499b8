"""What the engine sends back. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Literal

from spanwise.findings import Finding

FastPaths = frozenset[tuple[str, str]]  # each by its name and its device
# A kernel's bad access; a segfault or the like; and anything else, such as an assert or a hang.
Crash = Literal["gpu-fault", "host-fault", "other"]
FinishReason = Literal["stop", "length", "context"]
LoadingStep = Literal["starting", "meeting", "planning", "loading", "checking"]  # in their order


@dataclass(frozen=True)
class Progress:
    """How far the loading of the model has come."""

    step: LoadingStep
    loaded: float = 0  # the share of the weights


@dataclass(frozen=True)
class Fingerprint:
    """A digest of the model's config, weights, adapter and code, which a worker that is restarted must repeat.

    Without `reports_fingerprint`, it is made from the files' sizes and dates alone.
    """

    digest: str
    sampled: str = ""  # as earlier releases made it, from samples of the files. Their outputs record this one


@dataclass(frozen=True)
class Proving:
    """The fast paths that the worker is proving or capturing from now on, or none."""

    paths: FastPaths


@dataclass(frozen=True)
class Waiting:
    """This rank has been waiting for a long time for other ranks to join the pipeline."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class ModelInfo:
    """What a loaded model can do. The worker sends it when it is ready."""

    placement: str
    served_context: int  # the most tokens that a prompt and its answer may have together
    max_images: int = 0  # that the plan has room for in one prompt; 0 for a text model
    has_template: bool = False  # a chat template: its own, its family's or that of --chat-template
    takes_tools: bool = False
    fast_paths: FastPaths = frozenset()  # that are in use
    model_type: Literal["LLM", "embedding", "rerank"] = "LLM"  # as Xinference names them
    replicas: int = 1

    @property
    def abilities(self) -> list[str]:
        if self.model_type != "LLM":
            return ["embed" if self.model_type == "embedding" else "rerank"]
        able = {"chat": self.has_template, "generate": True, "vision": self.max_images, "tools": self.takes_tools}
        return [name for name, has in able.items() if has]


@dataclass(frozen=True)
class Accepted:
    """The request is valid and tokenized, and is waiting to be scheduled."""

    prompt_tokens: int = 0


@dataclass(frozen=True)
class Started:
    """The request is running. From here on, it fails if the worker is lost."""


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float | None  # the first token of a prompt has none
    alternatives: tuple["Logprob", ...] = ()
    spelling: bytes | None = None  # the token's bytes, if they aren't those of its text, as for a part of a character
    id: int | None = field(default=None, compare=False)  # the token's


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class TokenDelta:
    """A new part of an answer: text, reasoning or a whole call, never two of them."""

    text: str = ""
    logprob: Logprob | None = None
    reasoning: str = ""
    call: ToolCall | None = None
    progress: "Finished | None" = field(default=None, compare=False)  # the usage and timings so far


@dataclass(frozen=True)
class Pooled:
    """The result for one input of a `PoolingRequest`: an embedding, or a score."""

    index: int
    values: bytes  # float32, little-endian


@dataclass(frozen=True)
class Tokenized:
    """The answer to a `TokenizerRequest`."""

    tokens: list[int]
    text: str  # empty unless the tokens were given


@dataclass(frozen=True)
class Acceptance:
    """How speculation fared."""

    drafts: int = 0  # the steps that verified one
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def plus(self, draft_tokens: int, accepted_tokens: int) -> "Acceptance":
        """With one more draft."""
        return Acceptance(self.drafts + 1, self.draft_tokens + draft_tokens, self.accepted_tokens + accepted_tokens)


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    prompt_tokens: int
    new_tokens: int
    cached_tokens: int = 0
    stop: str | None = None  # the request's stop string that ended it
    reasoning_tokens: int = 0  # of the new ones, if the reasoning was separated
    prefill_seconds: float = field(default=0, compare=False)  # from its first step to its first token
    decode_seconds: float = field(default=0, compare=False)  # from its first token to its last
    acceptance: Acceptance = field(default=Acceptance(), compare=False)
    replica: int | None = field(default=None, compare=False)  # the one that answered, if there are several

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """The reason as OpenAI's API gives it, where a full context counts as "length"."""
        return "stop" if self.reason == "stop" else "length"


@dataclass(frozen=True)
class Failed:
    findings: tuple[Finding, ...]
    lost: bool = False  # the worker was lost: the request itself may be fine
    local: bool = False  # only this rank can tell why: its worker process ended or hung
    crash: Crash | None = None  # how this rank's own worker broke down, unless it was killed from outside


LastEvent = Tokenized | Finished | Failed
# A request gets these in this order, with notes (`Finding`) among them.
Event = Accepted | Started | Finding | TokenDelta | Pooled | LastEvent
