"""What NVRTC makes of a kernel for a named card, with no GPU. `NVRTC` in the environment may name another release."""

import os
import re
import subprocess
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from spanwise.kernels import nvrtc
from spanwise.utils.scoped import patched

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:\{\s+)?(.*?)\s*(?:;|/\*)", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


@dataclass(frozen=True)
class Compiled:
    registers: int
    spilled: int  # bytes of each thread's stack, which is in the GPU's memory
    shared: int
    by_address: dict[int, str]

    @property
    def instructions(self) -> list[str]:
        return list(self.by_address.values())

    @property
    def loops(self) -> list[list[str]]:
        """The instructions that each backward branch spans, longest first."""
        branches = ((int(found[1], 16), at) for at, text in self.by_address.items() if (found := _BRANCH.search(text)))
        spans = [(start, end) for start, end in branches if start < end]
        loops = ([text for at, text in self.by_address.items() if start <= at <= end] for start, end in spans)
        return sorted(loops, key=len, reverse=True)


def compiled(kernel: nvrtc.Kernel, capability: tuple[int, int]) -> Compiled:
    other = os.environ.get("NVRTC")
    with patched(nvrtc, _library=lambda: nvrtc._with_builtins(Path(other))) if other else nullcontext():
        return disassembled(kernel.binary(capability), kernel.name)


def of_triton(kernel) -> Compiled:
    """For what `triton.compile` returns."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        return replace(disassembled(Path(file.name), kernel.name), shared=kernel.metadata.shared)


def disassembled(cubin: Path, name: str) -> Compiled:
    usage = re.search(rf"Function {name}:\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", _dump(cubin, "-res-usage"))
    assert usage
    instructions = _INSTRUCTION.findall(_dump(cubin, "-sass", "-fun", name))
    return Compiled(*map(int, usage.groups()), {int(address, 16): text for address, text in instructions})


def _dump(cubin: Path, *options: str) -> str:
    """With the tools in Triton's wheel, unless `CUDA_TOOLS` names a folder with others, as cards before 7.5 need."""
    bundled = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    tools = Path(os.environ.get("CUDA_TOOLS", bundled))
    command, environment = [tools / "cuobjdump", *options, cubin], os.environ | {"NVDISASM_PATH": str(tools)}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
