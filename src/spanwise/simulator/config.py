"""Which machine to simulate, in a form that reaches child processes. Nothing here imports torch."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from spanwise.findings import unknown
from spanwise.hardware.card_table import Card
from spanwise.hardware.cards import parse_cards
from spanwise.utils.scoped import scoped_environ

FAULTS = (
    "peer-zeros",
    "peer-stale",
    "peer-large",
    "peer-oneway",
    "peer-strided",
    "peer-flaky",
    "peer-hang",
    "device-assert",
    "gpu-busy",
    "graph-wrong",
    "kernel-wrong",
    "kernel-crash",
    "nccl-wrong",
    "nccl-hang",
    "small-shm",
    "card-rounding",
)

_VARIABLE = "SPANWISE_SIMULATION"


@dataclass(frozen=True)
class SimulatorConfig:
    hardware: str
    faults: tuple[str, ...] = ()
    flash_attn: bool = False
    real_kernels: bool = False
    scratch: str = ""  # a folder that all the processes of one simulation share

    @classmethod
    def parse(
        cls, hardware: str, faults: str | Iterable[str] = (), flash_attn: bool = False, real_kernels: bool = False
    ) -> "SimulatorConfig":
        parse_cards(hardware)
        faults = (faults,) if isinstance(faults, str) else tuple(faults)
        for fault in faults:
            if fault not in FAULTS:
                raise unknown("fault", fault, FAULTS)
        return cls(hardware, faults, flash_attn, real_kernels)

    @classmethod
    def inherited(cls) -> "SimulatorConfig | None":
        """The simulation that a parent process has exported, if any."""
        if _VARIABLE not in os.environ:
            return None
        fields = json.loads(os.environ[_VARIABLE])
        return cls(**fields | {"faults": tuple(fields["faults"])})

    @property
    def cards(self) -> tuple[Card, ...]:
        return parse_cards(self.hardware)

    @contextmanager
    def exported(self) -> Iterator["SimulatorConfig"]:
        """Make this the machine of the Spanwise processes that are started inside the block."""
        with tempfile.TemporaryDirectory(prefix="spanwise-") as scratch:
            shared = replace(self, scratch=scratch)
            with scoped_environ({_VARIABLE: json.dumps(asdict(shared))}):
                yield shared

    def claim(self, event: str) -> bool:
        """True for the first caller only, across every process of the simulation."""
        try:
            Path(self.scratch, event).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def note_user(self, index: int) -> None:
        """This process has put something on a GPU, and so has a context there until it ends."""
        if self.scratch:
            with suppress(FileNotFoundError):  # the simulation has ended
                Path(self.scratch, f"gpu{index}-{os.getpid()}").touch()

    def users_of(self, index: int) -> list[int]:
        """The ids of the living processes that have."""
        pids = (int(path.name.partition("-")[2]) for path in Path(self.scratch).glob(f"gpu{index}-*"))
        return [pid for pid in pids if Path(f"/proc/{pid}").exists()] if self.scratch else []

    def __str__(self) -> str:
        return self.hardware + (f" with {', '.join(self.faults)}" if self.faults else "")
