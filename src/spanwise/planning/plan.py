"""The plan: where each part of a model goes, what that takes, and why."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from spanwise.findings import Finding

if TYPE_CHECKING:
    from spanwise.sharding.shard import Shard

Place = int | str  # a GPU's index, or "cpu": the values of a transformers device map
DeviceMap = dict[str, Place]

VERSION = 1
DRAFT_MODEL = "model"  # as a plan's `speculation`


@dataclass(frozen=True)
class GpuAllocation:
    """What a plan puts on one GPU, in bytes. `available` is its free memory less `reserve`, within `max_memory`."""

    index: int
    name: str
    weights: int
    cache: int
    activations: int
    available: int
    reserve: int
    blocks: tuple[str, ...]
    longest_activations: int | None = None  # at the plan's `longest_context`
    graphs: int = 0  # the part of `activations` that the engine keeps for its CUDA graphs
    draft: int = 0  # all that a draft model takes, or the weights of an MTP head
    expert_buffer: int = 0  # the part of `weights` into which offloaded experts are copied, a layer at a time
    streams_from: int = 0  # the fewest tokens in a forward pass for which they are

    @property
    def needed(self) -> int:
        return self.weights + self.cache + self.activations + self.draft


@dataclass(frozen=True)
class RankShare:
    """What one rank holds under tensor parallelism."""

    device: Place
    weights: int  # in bytes, with those that every rank has whole
    shares: dict[str, float]  # its fraction of each kind of unit, such as "attention" or "MLP"
    device_map: DeviceMap  # in which what only rank 0 holds is on "meta"

    @property
    def summary(self) -> str:
        return ", ".join(f"{kind} {share:.0%}" for kind, share in self.shares.items())


@dataclass(frozen=True)
class Replica:
    """One of several copies of a model."""

    options: dict[str, Any]  # keywords of `spanwise.load`, on top of those that were given: its GPUs, and any dtype
    speed: float = 1  # by the roofline, as a share of the fastest replica's


@dataclass(frozen=True)
class Streaming:
    """Offloaded experts go to their block's GPU for a long prompt."""

    least_tokens: Mapping[Place, int]  # by GPU: from how many in a forward pass that is faster than the CPU
    chunk: int  # the tokens of the engine's prefill step. 0 if whole prompts are read


@dataclass(frozen=True)
class Remedy:
    """A change that makes a model fit."""

    text: str
    options: dict[str, Any]  # keywords of `spanwise.load`, on top of those that were given. None unsets one
    new_gpus: tuple[str, ...] = ()  # the cards that the machine would need as well


@dataclass(frozen=True)
class Speed:
    """In tokens a second."""

    prefill: float
    decode: float
    estimated: bool = True
    speculative_decode: float | None = None  # with an MTP head's drafts, at the following
    acceptance_rate: float | None = None  # which is assumed, since only real text can tell


@dataclass(frozen=True)
class Plan:
    model: str
    fits: bool
    dtype: str
    attention: str
    quantization: str | None
    context: int  # the planned context: the tokens of each sequence that memory is reserved for
    batch: int
    images: int
    device_map: DeviceMap
    gpus: tuple[GpuAllocation, ...]
    cpu_weights: int = 0
    longest_context: int | None = None  # worked out only when no context was asked for
    reasons: dict[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    experts_kernel: str | None = None  # None where there is none to choose
    remedies: tuple[Remedy, ...] = ()  # if it doesn't fit, the cheapest first
    max_tiles: int | None = None  # None for a model that has no such setting
    max_pixels: int | None = None
    kv_cache: str | None = None  # its quantization
    prefill_chunk: int | None = None  # the tokens of a step that there is room for. None if whole prompts are budgeted
    picture_tokens: int | None = None  # likewise of one picture, beside chunks
    host_embedding: int = 0  # the bytes of an embedding that stays in host memory. They aren't in `cpu_weights`
    speed: Speed | None = None
    streamed_chunk: int | None = None  # the longer `prefill_chunk` of an engine whose offloaded experts are streamed
    speculation: str | None = None  # what drafts tokens: "mtp", "ngram" or "model"
    ranks: tuple[RankShare, ...] = ()  # under tensor parallelism. `gpus` has them in the same order
    shards: tuple["Shard", ...] = field(default=(), repr=False)  # their units, module by module
    shard: "Shard | None" = field(default=None, repr=False)  # in the plan of one of those ranks, its own
    replicas: tuple[Replica, ...] = ()  # if there are several. `gpus` and `ranks` then have those of all

    @property
    def max_context(self) -> int:
        """The requested context, or else the longest that fits."""
        return self.longest_context or self.context

    def as_dict(self) -> dict[str, Any]:
        """What `spanwise plan --json` prints."""
        fields = asdict(replace(self, shards=(), shard=None))
        return {"version": VERSION, **{name: fields[name] for name in fields if name not in ("shards", "shard")}}
