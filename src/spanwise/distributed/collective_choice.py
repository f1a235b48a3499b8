"""Chooses the ranks' collectives. On GPUs they are NCCL's if those pass their proof on every rank, or else gloo's."""

import json
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from spanwise import verify
from spanwise.distributed import collective_proof, nccl
from spanwise.distributed.collective import HostCollective
from spanwise.distributed.nccl import NcclCollective
from spanwise.findings import Finding, listing, refusal

Collective = HostCollective | NcclCollective
Result = TypeVar("Result")

_THROUGH_HOST, _DIRECT = "NCCL", "NCCL over direct links"  # as fast paths, which are barred separately
_LIMIT = 60.0  # seconds for NCCL to start and to prove itself
_GRACE = 15.0  # after the proof has raised on another rank, which will never take part again
_FAILURE = "nccl failure"  # a key in the store


def choose_collective(
    plain: HostCollective, store: dist.Store, device: torch.device, direct: bool = False, limit: float | None = None
) -> tuple[Collective, list[Finding]]:
    """Every rank calls this, and all get the same kind and the same notes.

    Rank 0's `direct` says that every link between the ranks' GPUs has passed its test.
    A hung kernel can't be taken back. So after `limit` seconds this raises, and the next process does without NCCL.
    """
    if device.type != "cuda":
        return plain.over_sockets(), []
    own = {
        "device": str(device),
        "card": str(torch.cuda.get_device_properties(device).uuid),
        "obstacle": _obstacle(device),
        "direct": (direct or plain.rank > 0) and not verify.is_barred(_DIRECT, device),
        "seed": secrets.randbits(62),
    }
    ranks = [json.loads(each) for each in plain.all_gather_text(json.dumps(own))]
    name = _DIRECT if all(rank["direct"] for rank in ranks) else _THROUGH_HOST
    failure = next((rank["obstacle"] for rank in ranks if rank["obstacle"]), "")
    if len({rank["card"] for rank in ranks}) < len(ranks):
        failure = "can't join ranks that share a card"
    outcome = failure or _proven(name, plain, store, device, ranks[0]["seed"], limit or _LIMIT)
    if isinstance(outcome, str):
        return plain, [verify.turned_off(name, listing(dict.fromkeys(rank["device"] for rank in ranks)), outcome)]
    return outcome, []


def _obstacle(device: torch.device) -> str:
    return "hung or crashed in its test" if verify.is_barred(_THROUGH_HOST, device) else nccl.why_unavailable()


def _proven(
    name: str, plain: HostCollective, store: dist.Store, device: torch.device, seed: int, limit: float
) -> NcclCollective | str:
    """NCCL's collectives, or the first failure that any rank has met."""
    limited = partial(_within, limit, name, store, device)
    fast, digest = None, ""

    def prove() -> str | None:
        nonlocal fast, digest
        fast = NcclCollective(plain, store, direct=name == _DIRECT)
        failure, digest = collective_proof.prove(fast, device, seed)
        return failure

    if (failure := verify.run_check(name, [device], partial(limited, prove))) and not digest:  # it has broken off
        store.set(_FAILURE, failure)
    failures, digests = zip(*map(json.loads, plain.all_gather_text(json.dumps([failure, digest]))), strict=True)
    if fast and not any(failures) and len(set(digests)) == 1:
        return fast
    if fast:
        verify.run_check(name, [device], partial(limited, fast.abort))
    return next(filter(None, failures), "gave the ranks sums that differ")


def _within(limit: float, name: str, store: dist.Store, device: torch.device, work: Callable[[], Result]) -> Result:
    """Do `work` on another thread, which is left behind if it hangs."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with torch.cuda.device(device):
                outcome.set_result(work())
        except dist.DistBackendError as error:  # its first line has only a place in PyTorch's source
            outcome.set_exception(RuntimeError(str(error).strip().rpartition("Last error:\n")[2] or error))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    deadline, why = time.monotonic() + limit, f"gave no result in {limit:g} seconds"
    while not wait([outcome], timeout=0.2).done:
        if store.check([_FAILURE]):
            deadline = min(deadline, time.monotonic() + _GRACE)
            why = f"hung after it {store.get(_FAILURE).decode()} on another rank"
        if time.monotonic() > deadline:
            raise refusal("fast-path", f"on {device}, {name} {why}.", "spanwise doctor tests the GPUs")
    return outcome.result()
