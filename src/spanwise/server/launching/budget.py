"""Who has which part of each GPU.

The driver's count of free memory isn't enough: a model that is loading, or idle, hasn't yet taken all that it will.
So each launch has a claim, which it can't exceed, on what the GPU had free before there were any.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spanwise.findings import listing, refusal
from spanwise.options import Options

Json = dict[str, Any]


class Budget:
    def __init__(self, operator: Options) -> None:
        self._operator = operator
        self._idle: dict[int, int] = {}  # what a GPU had free when it last had no claims
        self.claims: dict[str, Mapping[int, int]] = {}  # by uid, then by GPU

    def account(self, gpus: Sequence[Json]) -> list[Json]:
        """The GPUs that the operator allows, each with its `claims`, and what a new launch has `available` there."""
        accounts = []
        for gpu in gpus:
            index, limit = gpu["index"], self._operator.memory_limit(gpu["index"])
            if limit == 0 or (self._operator.gpus not in (None, "all") and index not in self._operator.gpus):
                continue
            claims = {uid: claim[index] for uid, claim in list(self.claims.items()) if index in claim}
            self._idle[index] = max(self._idle.get(index, 0), gpu["free"]) if claims else gpu["free"]
            room = self._idle[index] - gpu["reserve"]
            left = min(room, room if limit is None else limit) - sum(claims.values())
            accounts.append({**gpu, "claims": claims, "available": max(min(left, gpu["free"] - gpu["reserve"]), 0)})
        return accounts

    def confine(self, options: Options, gpus: Sequence[Json]) -> Options:
        """`options`, kept to what is left. A full GPU gets one byte, since the planner passes over one with none."""
        limits: dict[int | str, int | str] = {gpu["index"]: max(gpu["available"], 1) for gpu in self.account(gpus)}
        for index in () if options.gpus in (None, "all") else options.gpus:
            if index not in limits:
                fix = f"choose from {listing(map(str, limits), 16)}" if limits else "leave gpus out to run on the CPU"
                raise refusal("usage", f"this server has no GPU {index} to use.", fix)
        return replace(options, max_memory=limits)


def needs_of(plan: Json) -> dict[int, int]:
    return {share["index"]: share["weights"] + share["cache"] + share["activations"] for share in plan["gpus"]}


def claim_of(plan: Json) -> dict[int, int]:
    """With a reserve of its own, since each process has its own CUDA context."""
    needs = needs_of(plan)
    return {share["index"]: needs[share["index"]] + share["reserve"] for share in plan["gpus"]}


def pinned(options: Options, plan: Json) -> Options:
    """The options with which a worker comes to this plan again, and takes no more than it says."""
    needs = needs_of(plan)
    limits: dict[int | str, int | str] = {str(index): size for index, size in needs.items()}
    return replace(options, gpus=list(needs) or None, max_memory=limits, context=plan["context"])
