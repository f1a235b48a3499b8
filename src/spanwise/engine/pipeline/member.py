"""What a rank tells the others about itself, and whether they can work together."""

import json
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import psutil

from spanwise.checkpoint.fingerprint import fingerprint
from spanwise.checkpoint.model import Checkpoint
from spanwise.engine.ranks import Rank
from spanwise.findings import Cause, Finding, SpanwiseError, raise_errors, refusal
from spanwise.machine.attention import AMPERE
from spanwise.machine.gpus import Gpu, describe_gpus
from spanwise.options import Options
from spanwise.planning.choice import available, candidates, check_kernels, reserve
from spanwise.planning.stages import CPU
from spanwise.units import counted
from spanwise.versions import installed

_MOST_DIFFERENCES = 4


@dataclass(frozen=True)
class Member:
    """It travels as JSON, so that ranks of different releases can still tell each other so."""

    host: str = field(default_factory=socket.gethostname)
    gpus: Sequence[Gpu] = ()
    software: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    trouble: Sequence[Finding] = ()  # why it can't take part

    @classmethod
    def of(cls, rank: Rank, options: Options, checkpoint: Checkpoint) -> "Member":
        raise_errors(checkpoint.headers.findings)
        wanted = {
            "bitsandbytes": options.quantize,
            "peft": checkpoint.adapter,
            "flash_attn": options.attention == "flash",
        }
        packages = ["spanwise", "torch", "transformers", *(name for name, used in wanted.items() if used)]
        # Builds of one release may differ: an old card needs another CUDA than a new one.
        software = {name: version.public if (version := installed(name)) else "none" for name in packages}
        flags = {"--dtype": options.dtype_name, "--quantize": str(options.quantize), "--attention": options.attention}
        flags["--trust-remote-code"] = str(options.trust_remote_code)
        return cls(gpus=_own_gpus(rank, options), software=software, flags=flags, files=fingerprint(checkpoint))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "Member":
        fields = json.loads(text)
        try:
            gpus = [Gpu(**gpu | {"capability": tuple(gpu["capability"])}) for gpu in fields["gpus"]]
            return cls(
                **fields | {"gpus": gpus, "trouble": [Finding(**each | {"evidence": ()}) for each in fields["trouble"]]}
            )
        except (TypeError, KeyError):  # another release, as the comparison will say
            return cls(fields["host"], software=fields["software"])


def name_of(number: int, members: Sequence[Member]) -> str:
    return f"rank {number} (on {members[number].host})"


def blamed(findings: Sequence[Finding], name: str) -> tuple[Finding, ...]:
    return tuple(replace(finding, message=f"{name}: {finding.message}") for finding in findings)


def check_agreement(members: Sequence[Member]) -> None:
    """Every rank comes to the same verdict."""
    for number, member in enumerate(members):
        if member.trouble:
            raise SpanwiseError(*blamed(member.trouble, name_of(number, members)))
    topics: list[tuple[str, Cause, str, str]] = [
        ("software", "version-mismatch", "versions", "install the same ones on every machine"),
        ("flags", "usage", "flags", "give every rank the same ones"),
        ("files", "checkpoint-damaged", "checkpoints", "copy the same files to every machine"),
    ]
    for number, member in enumerate(members):
        pair = f"{name_of(0, members)} and {name_of(number, members)}"
        for topic, cause, plural, fix in topics:
            if lines := _differences(getattr(members[0], topic), getattr(member, topic)):
                raise refusal(cause, "\n".join([f"{pair} have different {plural}:", *lines]), fix)
        if (member.gpus[0].index == CPU) != (members[0].gpus[0].index == CPU):
            message = f"of {pair}, only one has a GPU. The other would hold the whole pipeline up."
            raise refusal("gpu-missing", message, "spanwise doctor says why a GPU isn't seen")


def _differences(first: dict[str, str], second: dict[str, str]) -> list[str]:
    lines = [
        f"{name}: {first.get(name, 'none')[:80]} against {second.get(name, 'none')[:80]}"
        for name in first | second
        if first.get(name) != second.get(name)
    ]
    return lines[:_MOST_DIFFERENCES] + [f"and {len(lines) - _MOST_DIFFERENCES} more"] * (len(lines) > _MOST_DIFFERENCES)


def _own_gpus(rank: Rank, options: Options) -> list[Gpu]:
    """A machine's GPUs are dealt out to its ranks in order. With none, so is its memory."""
    machine = () if options.device_map else describe_gpus()
    everything = replace(options, gpus=options.gpus or "all")
    gpus = next(candidates(machine, everything), [])
    raise_errors(check_kernels(machine, gpus, everything))
    if not gpus:
        memory = psutil.virtual_memory().available // rank.local_count
        return [_limited(Gpu(CPU, "CPU", AMPERE, memory, memory), options)]
    if len(gpus) < rank.local_count:
        message = f"each stage needs a GPU, and {counted(rank.local_count, 'stage')} have {counted(len(gpus), 'GPU')}."
        raise refusal("gpu-missing", message, "start fewer stages on this machine")
    start, stop = (len(gpus) * number // rank.local_count for number in (rank.local_number, rank.local_number + 1))
    return [_limited(gpu, options) for gpu in gpus[start:stop]]


def _limited(gpu: Gpu, options: Options) -> Gpu:
    """As if `--max-memory` were all that it had, since that flag is each machine's own."""
    return replace(gpu, free=min(gpu.free, available(gpu, options) + reserve(gpu)))
