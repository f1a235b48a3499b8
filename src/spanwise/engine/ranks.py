"""A process's place in a pipeline. Nothing here imports torch."""

import os
from dataclasses import dataclass, field

from spanwise.findings import refusal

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
