"""Runs a function in a process for each rank, and has the functions that the tests of collectives run there."""

import os
import statistics
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

from spanwise import verify
from spanwise.distributed.collective import HostCollective
from spanwise.distributed.collective_choice import choose_collective
from spanwise.findings import SpanwiseError
from spanwise.simulator.rig import Rig
from spanwise.simulator.session import simulate
from spanwise.utils.fork_server import fork_server
from spanwise.utils.scoped import scoped_environ
from spanwise.utils.subprocesses import ChildProcess
from spanwise.utils.units import GiB
from spanwise.worker.graphs.cpu import CpuGraphPool
from spanwise.worker.graphs.pool import GraphPool
from spanwise.worker.graphs.recorder import Uncapturable

WIDTH = 64


@contextmanager
def rank_runner():
    """Yields `run(function, devices, *args)`, which returns each rank's `function(member, *args)`."""

    def run(function, devices, *args, cards=None, faults=()):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            children = []
            for rank in range(len(devices)):
                given = function, args, f"{folder}/store", rank, devices, cards, faults
                children.append(ChildProcess(f"{__name__}:serve", *given, start=fork))
                stack.callback(children[-1].stop)
            return [child.receive() for child in children]

    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with scoped_environ({"PYTHONPATH": os.pathsep.join(path)}), fork_server([__name__, "torch._dynamo"]) as fork:
        yield run


@dataclass
class Member:
    plain: HostCollective
    store: dist.Store
    device: torch.device
    rig: Rig | None

    def choose(self, **options):
        return choose_collective(self.plain, self.store, self.device, **options)


def serve(channel, function, args, path, rank, devices, cards, faults):
    store, device = dist.FileStore(path, -1), torch.device(devices[rank])
    with simulate(cards, faults) if cards else nullcontext() as rig, torch.inference_mode():
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            channel.send(function(Member(HostCollective(store, rank, len(devices)), store, device, rig), *args))
        except Exception:
            traceback.print_exc()
            os._exit(1)
        channel.receive()  # until all have ended


def term(rank, rows, dtype=torch.bfloat16):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rank)).to(dtype)


def widths_for(size):
    """Unequal, and the first rank has nothing."""
    return list(range(0, 5 * size, 5))


def _on_host(member, name):
    ranks = member.plain if name == "gloo" else member.choose()[0]
    assert ranks.name == name
    return ranks


def on_the_cpu(member, name, sizes):
    ranks, results = _on_host(member, name), {}
    for rows in sizes:
        own = term(ranks.rank, rows)
        gathered = ranks.gather(own[:, : widths_for(ranks.size)[ranks.rank]], widths_for(ranks.size))
        results[rows] = ranks.all_reduce(own.clone()), ranks.broadcast(own.clone()), gathered
    return results, ranks.all_gather_text("é" * ranks.rank), _listening()


def _listening():
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def timed(member, name, sizes):
    """For each size in bytes, the median and the mean seconds of an all-reduce, with each rank on a core of its own."""
    core = sorted(os.sched_getaffinity(0))[member.plain.rank]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})
    ranks, results = _on_host(member, name), []
    for size in sizes:
        values, times = torch.zeros(size // 4), []
        for _ in range(min(2000, 2**27 // size)):
            start = time.perf_counter()
            ranks.all_reduce(values)
            times.append(time.perf_counter() - start)
        results.append((statistics.median(times), statistics.mean(times)))
    return results


def without_sockets(member):
    if member.plain.rank:
        tempfile.tempdir = os.devnull
    return member.choose()[0].name


def out_of_step(member):
    try:
        member.choose()[0].all_reduce(torch.ones(4 + member.plain.rank))
    except SpanwiseError as error:
        return error.findings[0].cause


def losing_a_rank(member, name):
    ranks = _on_host(member, name)
    if ranks.rank:
        member.store.get("connected")
        member.plain = None  # its connections close with the last reference
        return None
    member.store.set("connected", "")
    try:
        ranks.all_reduce(torch.ones(4))
    except SpanwiseError as error:
        return error.findings[0].cause


def cpu_replays(member):
    """Rank 1 reads a number from its tensor, which is another one in the second replay."""
    ranks = member.plain

    def step(values):
        if ranks.rank:
            bool(values[0] > 0)
        return ranks.all_reduce(ranks.all_reduce(values * 2) + 1)

    def varying(values):
        return ranks.all_reduce((values[values > 0] if ranks.rank else values) * 1)

    program = CpuGraphPool().record(step, [torch.ones(2)])
    results = [program(torch.full((2,), value)).tolist() for value in (3.0, -1.0, 5.0)]
    try:
        CpuGraphPool().record(varying, [torch.ones(2)])
    except Uncapturable:
        results.append("refused")
    return results, ranks.all_reduce(torch.ones(1)).item()


def choice(member, environment=None, barred=(), **options):
    """The collective's name, the notes, a sum, and whether any copy has gone from one GPU to another."""
    os.environ.update(environment or {})
    verify.supervisor = verify.Supervisor(frozenset(barred))
    ranks, notes = member.choose(**options)
    total = ranks.all_reduce(torch.full((3,), ranks.rank + 1.0, device=member.device)).tolist()
    return ranks.name, [note.message for note in notes], total, bool(member.rig.peer_copies)


def direct_choice(member, barred=()):
    return choice(member, barred=barred, direct=True)


def without_nccl(member):
    dist.is_nccl_available = lambda: member.plain.rank == 0
    return choice(member)


def hanging(member, direct):
    """What the client is told: the failure, and the paths that were being proved."""
    told = []
    verify.supervisor = verify.Supervisor(tell=told.append)
    try:
        member.choose(direct=direct, limit=0.3)
    except SpanwiseError as error:
        return error.findings[0].message, verify.is_fatal(error), told[-1]


def bare_nccl(member):
    """NCCL as it comes: a sum, or the error."""
    group, options = dist.ProcessGroupNCCL(member.store, member.plain.rank, member.plain.size), dist.AllreduceOptions()
    options.asyncOp, values = False, torch.full((2,), member.plain.rank + 1.0, device=member.device)
    try:
        group.allreduce([values], options)
    except RuntimeError as error:
        return str(error)
    return values.tolist()


class _Block(nn.Module):
    def __init__(self, ranks, waits):
        super().__init__()
        self._ranks, self._waits = ranks, waits

    def forward(self, hidden):
        if self._waits:
            hidden.sum().item()
        return self._ranks.all_reduce(hidden * (self._ranks.rank + 1))


def graph_step(member, waiting_rank=None, rank_without_room=None):
    """Records a step of two blocks, which multiply by 1 + 2 + ... each, and replays it on other inputs."""
    device, rig = member.device, member.rig
    free, reserved = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    ranks, notes = member.choose()
    outside = free - torch.cuda.mem_get_info(device)[0] - (torch.cuda.memory_reserved(device) - reserved)
    blocks, widths = [_Block(ranks, False), _Block(ranks, ranks.rank == waiting_rank)], widths_for(ranks.size)

    def step(inputs):
        hidden = blocks[1](blocks[0](ranks.broadcast(inputs.to(device))))
        return ranks.gather(hidden[:, : widths[ranks.rank]], widths)

    pool = GraphPool({device.index: 0 if ranks.rank == rank_without_room else GiB}, {})
    pool.agree = member.plain.all_gather_text
    report = {"name": ranks.name, "notes": notes, "outside": outside, "listening": _listening(), "results": []}
    try:
        program = pool.record(step, [torch.zeros(4, WIDTH)], modules=blocks)
    except Uncapturable as reason:
        return report | {"refused": str(reason), "sum": ranks.all_reduce(torch.ones(1, device=device)).item()}
    for seed in (7, 8):
        if rig:
            rig.start_roofline()
            before = rig.launches
        result = program(term(seed + 10 * ranks.rank, 4, torch.float32))
        if rig:
            report["launches"], report["bytes"] = rig.launches - before, dict(rig.bytes_moved[device.index])
        report["results"].append(None if result is None else result.cpu())
    return report | {"eager": [block in program.eager for block in blocks]}


def assert_step_is_right(reports):
    size = len(reports)
    for seed, result in zip((7, 8), reports[0]["results"], strict=True):
        hidden = term(seed, 4, torch.float32) * (size * (size + 1) // 2) ** 2
        torch.testing.assert_close(result, torch.cat([hidden[:, :width] for width in widths_for(size)], -1))
