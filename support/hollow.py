"""Runs a model at its real width on simulated cards, for its counts alone: large ops are counted but not computed.

Its weights are zeros that take no memory, and so are the results of those ops. The answers mean nothing. A kernel in
CUDA C has to run for its bytes to be counted, so of a large launch a sample of the blocks runs. Those miss what
their neighbours would have left in the cache, and for experts, whose blocks differ, the count may be a tenth off.
"""

import ctypes
import json
import math
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch

import spanwise
from spanwise import verify
from spanwise.checkpoint import headers
from spanwise.quantization import loading, mtp
from spanwise.runtime import mtp as head_loading
from spanwise.simulator import copies, costs, cuda_c, memory
from spanwise.simulator.builds import with_suitable_build
from spanwise.simulator.execution import Execution
from spanwise.utils.nested import leaves, map_leaves
from spanwise.utils.scoped import patched
from spanwise.worker import trial
from spanwise.worker.graphs import pool

_LARGE = 2**17  # numbers in a tensor
_WEIGHTS = 2**23  # bytes from which a tensor is read only by large ops, so that it needn't be cleared
# Their operands don't show their size. And where a launch is skipped, the heap's leftovers could hold NaN.
_UNWRITTEN = {*costs.NO_KERNEL, "zeros"}
_ALIGNMENT = 512  # of what CUDA allocates
_MOST_EXPERTS = 2**12
_SAMPLED_BLOCKS = 14  # of a large launch, at least
_STRIDES = 1, 3, 7, 13, 31, 61, 127, 251, 509, 1021  # primes, so that a sample has blocks from all over a grid
_CACHED = 2**21  # bytes of a tensor that a launch moves only once, however many of its blocks read it
_SAMPLING_ENTRY = """
static unsigned stride;
EXPORTED const char* launch(uint3* shape, const char* values, simulator::Tensor* tensors, int number, int counts) {{
    stride = shape[2].x;
    auto body = [] {{ if (simulator::blocks % stride == 0) {name}({arguments}); }};
    return simulator::launch(body, shape, values, tensors, number, counts);
}}
"""


def write_hollow_weights(tensors, folder):
    """A safetensors file for tensors on `meta`, which is a header and a hole."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in tensors.items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@contextmanager
def hollow_simulation(cards):
    """Routers choose experts at random. A proof in which an op was skipped fails only if it raises."""
    skipper, scribble = _Skipper(), memory.scribble
    with (
        patched(Execution, compute=lambda *args, **kwargs: skipper.compute(*args, **kwargs)),
        patched(cuda_c, execute=skipper.execute, _ENTRY=_SAMPLING_ENTRY, _compiled=cache(cuda_c._compiled.__wrapped__)),
        patched(copies, copy=skipper.copy, to_copy=skipper.to_copy),
        patched(memory, scribble=lambda host, with_nan: host.nbytes() < _WEIGHTS and scribble(host, False)),
        patched(verify, run_check=skipper.run_check, logits_error=lambda *_: 0.0),
        patched(trial, logits_error=lambda *_: 0.0),
        patched(trial.Trial, _chunk_reads_state=lambda _: True),
        patched(headers, find_unwritten=lambda *_: None),
        patched(mtp, require_trained=lambda *_: None),
        patched(head_loading, require_trained=lambda *_: None),
        patched(loading, round_into=lambda *_: None),
        spanwise.simulate(cards) as rig,
        with_suitable_build(),
        patched(rig, start_roofline=partial(skipper.start_roofline, rig.start_roofline)),
    ):
        yield rig


class _Skipper:
    def __init__(self):
        self._compute, self._copy, self._to_copy = Execution.compute, copies.copy, copies.to_copy
        self._run_check, self._skipped = verify.run_check, 0
        self._measured = {}  # the bytes of each kind of launch

    def start_roofline(self, start):
        """Launches of one shape may read more or less in another step."""
        self._measured.clear()
        start()

    def execute(self, rig, kernel, shape, arguments, ranges):
        sizes = tuple(size for _, size in ranges.values())
        proves_a_kernel = any(name != pool.NAME for name, _ in verify.supervisor.proving)
        if proves_a_kernel and max(sizes) < 2 * _LARGE:
            return _sampled(rig, kernel, shape, arguments, ranges, stride=1)
        self._skipped += 1
        if rig.counts_work and (kernel, shape, sizes) not in self._measured:
            stride = max(each for each in _STRIDES if each == 1 or each * _SAMPLED_BLOCKS <= math.prod(shape[:3]))
            self._measured[kernel, shape, sizes] = _sampled(rig, kernel, shape, arguments, ranges, stride)
        return self._measured.get((kernel, shape, sizes), 0)

    def compute(self, execution, op, *args, **kwargs):
        if op._opname == "topk" and args[0].shape[-1] <= _MOST_EXPERTS:
            op = _at_random(op)
        elif op._opname in _UNWRITTEN and (kwargs.get("device") or args[0].device).type == "cuda":
            return _zeros_for(execution.rig, op, args, kwargs)
        elif any(tensor.numel() >= _LARGE for tensor in leaves((args, kwargs))):
            self._skipped += 1
            return _zeros_for(execution.rig, op, args, kwargs)
        return self._compute(execution, op, *args, **kwargs)

    def copy(self, rig, op, target, *args):
        if target.numel() < _LARGE or not target.is_cuda:
            return self._copy(rig, op, target, *args)
        self._skipped += 1
        return target

    def to_copy(self, rig, op, source, **options):
        if source.numel() < _LARGE or (options.get("device") or source.device).type != "cuda":
            return self._to_copy(rig, op, source, **options)
        self._skipped += 1
        return _zeros_for(rig, op, (source,), options)

    def run_check(self, name, devices, check):
        def lenient():
            before, failure = self._skipped, check()
            return None if self._skipped > before and failure and failure.startswith("gave") else failure

        return self._run_check(name, devices, lenient)


def _zeros_for(rig, op, args, kwargs):
    """The op's results, as zeros. Those that it would write in place stay as they are."""
    schema = op._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = [given[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if written and len(written) == len(schema.returns):
        return written[0] if len(written) == 1 else tuple(written)
    overloads = getattr(getattr(torch.ops, schema.name.partition("::")[0]), op._opname)
    args, kwargs = map_leaves((args, kwargs | ({"device": "meta"} if "device" in kwargs else {})), _on_meta)
    return map_leaves(getattr(overloads, schema.overload_name or "default")(*args, **kwargs), partial(_zeros, rig))


def _sampled(rig, kernel, shape, arguments, ranges, stride):
    """The bytes that a launch moves, from every `stride`th of its blocks."""
    tensors, blocks = (cuda_c._Tensor * len(ranges))(*ranges.values()), math.prod(shape[:3])
    launch, sizes = cuda_c._compiled(kernel), (ctypes.c_uint * 9)(*shape, stride)
    if failure := launch(sizes, arguments, tensors, len(tensors), rig.counts_work):
        rig.lose_context(f"{failure.decode()} in the kernel {kernel.name}")
    scaled = [(each.moved * blocks // (blocks // stride), each) for each in tensors]
    return sum(max(min(moved, each.size), each.moved) if each.size <= _CACHED else moved for moved, each in scaled)


def _at_random(topk):
    def choose(scores, *args):
        return topk._op(torch.rand_like(scores), *args)

    return SimpleNamespace(_opname=topk._opname, _schema=topk._schema, tags=topk.tags, _op=choose)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _zeros(rig, like):
    """On the current GPU. The system gives out their pages only when those are written."""
    size = like.untyped_storage().nbytes()
    zeros = np.zeros(size + _ALIGNMENT, np.uint8)
    storage = torch.from_numpy(zeros[-zeros.ctypes.data % _ALIGNMENT :][:size]).untyped_storage()
    host = torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, like.shape, like.stride())
    if not rig.thread.capture:
        return memory.on_gpu(memory.adopt(rig, rig.index(), storage), host)
    result = memory.unwritten(rig, rig.index(), host)
    if result.nbytes < _WEIGHTS:  # a graph's memory has been used before
        rig.submit(rig.index(), memory.on_host(result).zero_)
    return result
