"""Keeps account of the memory that each loaded model has claimed, on the GPUs and on the host.

The driver's count of free memory isn't enough: a model that is loading, or idle, hasn't yet taken all that it will. So
each launch claims what its plan needs, and may not exceed that.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from spanwise.config import LoadOptions
from spanwise.planning.host import host_room
from spanwise.planning.plan import Place

Json = dict[str, Any]
Bytes = dict[Place, int]
HOST = "cpu"


class MemoryBudget:
    def __init__(self, operator: LoadOptions) -> None:
        self._limits = operator
        self._idle: Bytes = {}  # what each place had free when it last had no claims
        self.claims: dict[str, Mapping[Place, int]] = {}  # by uid

    def accounts(self, gpus: Sequence[Json]) -> list[Json]:
        """The GPUs that the operator allows, each with its `claims`, and what a new launch has `available` there."""
        room = self.room(gpus)
        allowed = {gpu["index"]: gpu for gpu in gpus if gpu["index"] in room}
        return [{**gpu, "claims": self._claims_on(index), "available": room[index]} for index, gpu in allowed.items()]

    def room(self, gpus: Sequence[Json], without: Collection[str] = ()) -> Bytes:
        """What a plan may use on the host and on each GPU that the operator allows, were these models unloaded."""
        room: Bytes = {HOST: self._room_on(HOST, host_room(LoadOptions()), self._limits.host_limit, without)}
        for gpu in gpus:
            index, limit = gpu["index"], self._limits.memory_limit(gpu["index"])
            if limit != 0 and (self._limits.chooses_gpus or index in (self._limits.gpus or ())):
                room[index] = self._room_on(index, gpu["free"] - gpu["reserve"], limit, without)
        return room

    def _room_on(self, place: Place, free: int, limit: int | None, without: Collection[str]) -> int:
        claims = self._claims_on(place)
        idle = self._idle[place] = max(self._idle.get(place, 0), free) if claims else free
        staying = [size for uid, size in claims.items() if uid not in without]
        left = (idle if limit is None else min(idle, limit)) - sum(staying)
        return max(min(left, free) if len(staying) == len(claims) else left, 0)  # other programs may have come since

    def _claims_on(self, place: Place) -> dict[str, int]:
        return {uid: claim[place] for uid, claim in list(self.claims.items()) if place in claim}


def needs_of(plan: Json) -> dict[int, int]:
    """A plan's bytes on each of its GPUs."""
    parts = ("weights", "cache", "activations", "draft")
    return {gpu["index"]: sum(gpu[part] for part in parts) for gpu in plan["gpus"]}


def host_need_of(plan: Json) -> int:
    return plan["cpu_weights"] + plan.get("host_embedding", 0)


def claim_of(plan: Json) -> Bytes:
    """On a GPU it includes the reserve, since each worker has its own CUDA context."""
    needs = needs_of(plan)
    claim: Bytes = {gpu["index"]: needs[gpu["index"]] + gpu["reserve"] for gpu in plan["gpus"]}
    return claim | ({HOST: on_host} if (on_host := host_need_of(plan)) else {})
