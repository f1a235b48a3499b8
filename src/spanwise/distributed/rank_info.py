"""What a rank tells the others about itself, and whether they can work together."""

import json
import socket
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from spanwise.checkpoint.fingerprint import fingerprint
from spanwise.checkpoint.model import Checkpoint
from spanwise.config import LOAD_OPTIONS, LoadOptions
from spanwise.engine.config import Rank
from spanwise.findings import Cause, Finding, SpanwiseError, raise_errors, refusal
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu, describe_gpus
from spanwise.hardware.host import available_memory
from spanwise.hardware.roofline import Peaks
from spanwise.planning.pipeline import CPU, divide_gpus, limited
from spanwise.quantization.library import LibraryQuantization
from spanwise.quantization.selection import quantization_of
from spanwise.utils.versions import installed

_MAX_DIFFERENCES = 4


@dataclass(frozen=True)
class RankInfo:
    """A rank's GPUs, versions, flags and files. It is sent as JSON, so that any two releases can compare theirs."""

    host: str = field(default_factory=socket.gethostname)
    gpus: Sequence[Gpu] = ()
    software: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    errors: Sequence[Finding] = ()  # why it can't take part

    @classmethod
    def of(cls, rank: Rank, options: LoadOptions, checkpoint: Checkpoint) -> "RankInfo":
        raise_errors(checkpoint.headers.findings)
        library = quantization_of(checkpoint)
        wanted = {
            "bitsandbytes": isinstance(library, LibraryQuantization) and library.method == "bitsandbytes",
            "peft": checkpoint.adapter,
            "flash_attn": options.attention == "flash",
        }
        packages = ["spanwise", "torch", "transformers", *(name for name, used in wanted.items() if used)]
        # Builds of one release may differ: an old card needs another CUDA than a new one.
        software = {name: version.public if (version := installed(name)) else "none" for name in packages}
        flags = {each.flag: str(getattr(options, each.attribute)) for each in LOAD_OPTIONS.values() if each.all_ranks}
        gpus = _own_gpus(rank, options) if options.shard_count == 1 else []  # shards get theirs from the plan
        return cls(gpus=gpus, software=software, flags=flags, files=fingerprint(checkpoint))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "RankInfo":
        fields = json.loads(text)
        try:
            gpus = [
                Gpu(**gpu | {"capability": tuple(gpu["capability"]), "peaks": Peaks(*gpu["peaks"])})
                for gpu in fields["gpus"]
            ]
            return cls(
                **fields | {"gpus": gpus, "errors": [Finding(**each | {"evidence": ()}) for each in fields["errors"]]}
            )
        except (TypeError, KeyError):  # another release, as the comparison will say
            return cls(fields["host"], software=fields["software"])


def name_of(number: int, ranks: Sequence[RankInfo]) -> str:
    return f"rank {number} (on {ranks[number].host})"


def attributed_to(findings: Sequence[Finding], name: str) -> tuple[Finding, ...]:
    return tuple(replace(finding, message=f"{name}: {finding.message}") for finding in findings)


def check_agreement(ranks: Sequence[RankInfo]) -> None:
    """Raise if the ranks differ in anything that they must share. Every rank comes to the same result."""
    for number, info in enumerate(ranks):
        if info.errors:
            raise SpanwiseError(*attributed_to(info.errors, name_of(number, ranks)))
    topics: list[tuple[str, Cause, str, str]] = [
        ("software", "version-mismatch", "versions", "install the same ones on every machine"),
        ("flags", "usage", "flags", "give every rank the same ones"),
        ("files", "checkpoint-damaged", "checkpoints", "copy the same files to every machine"),
    ]
    for number, info in enumerate(ranks):
        pair = f"{name_of(0, ranks)} and {name_of(number, ranks)}"
        for topic, cause, plural, fix in topics:
            if lines := _differences(getattr(ranks[0], topic), getattr(info, topic)):
                raise refusal(cause, "\n".join([f"{pair} have different {plural}:", *lines]), fix)
        if info.gpus and (info.gpus[0].index == CPU) != (ranks[0].gpus[0].index == CPU):
            message = f"of {pair}, only one has a GPU. The other would hold the whole pipeline up."
            raise refusal("gpu-missing", message, "spanwise doctor says why a GPU isn't seen")


def _differences(first: dict[str, str], second: dict[str, str]) -> list[str]:
    lines = [
        f"{name}: {first.get(name, 'none')[:80]} against {second.get(name, 'none')[:80]}"
        for name in first | second
        if first.get(name) != second.get(name)
    ]
    return lines[:_MAX_DIFFERENCES] + [f"and {len(lines) - _MAX_DIFFERENCES} more"] * (len(lines) > _MAX_DIFFERENCES)


def _own_gpus(rank: Rank, options: LoadOptions) -> list[Gpu]:
    """With no GPUs, the host's memory is divided among the machine's ranks."""
    if gpus_by_rank := divide_gpus(() if options.device_map else describe_gpus(), options, rank.local_count):
        return gpus_by_rank[rank.local_number]
    memory = available_memory() // rank.local_count
    limit = options.host_limit if isinstance(options.max_memory, Mapping) else options.max_memory
    return [limited(Gpu(CPU, "CPU", AMPERE, memory, memory), replace(options, max_memory=limit))]
