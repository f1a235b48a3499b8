"""Runs offloaded experts on their block's GPU for a long prompt, by copying one layer at a time into a buffer there.

Each such module has a twin, whose weights are views of that buffer. The copies come straight from host memory.
"""

import copy
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.findings import Finding
from spanwise.planning.blocks import named_tensors
from spanwise.planning.plan import GpuAllocation, Plan
from spanwise.quantization.layers.experts import is_experts
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.runtime.hooks import ExpertsHook, MethodHook, hooks_of
from spanwise.utils.torch_internals import allocation_size


@torch.inference_mode(False)  # or the buffer could be written only in that mode
@torch.no_grad()
def stream_experts(model: nn.Module, plan: Plan) -> list[Finding]:
    """Allocate the plan's buffers, and prove the GPUs' kernels for those experts. Returns the proofs' notes."""
    notes = []
    for gpu in (gpu for gpu in plan.gpus if gpu.expert_buffer):
        buffer, alike = _Buffer(gpu), defaultdict(list)
        for experts in (each for block in gpu.blocks for each in model.get_submodule(block).modules()):
            is_offloaded = is_experts(experts) and any(isinstance(hook, ExpertsHook) for hook in hooks_of(experts))
            if is_offloaded and (twin := buffer.twin_of(experts)):
                alike[_layout(experts)].append(StreamingHook(experts, twin, buffer, gpu.streams_from))
        for hooks in alike.values():
            twins = nn.ModuleList(hook.twin for hook in hooks if hook.twin)
            _copy_weights(hooks[0].module, twins[0])
            notes += enable_fast_paths(twins)
    return list(dict.fromkeys(notes))


class _Buffer:
    def __init__(self, gpu: GpuAllocation) -> None:
        self.device = torch.device("cuda", gpu.index)
        self._bytes = torch.empty(gpu.expert_buffer, dtype=torch.uint8, device=self.device)
        self._lock, self._released = threading.Lock(), torch.cuda.Event()

    def twin_of(self, experts: Any) -> nn.Module | None:
        """None if they are larger than was planned, as when an adapter has expanded them."""
        tensors, shapes = dict(named_tensors(experts)), _shapes_in_rows(experts)
        if sum(allocation_size(tensor.nbytes) for tensor in tensors.values()) > len(self._bytes):
            return None
        replacements: dict[int, Any] = {id(experts.config): experts.config}
        start = 0
        for tensor in tensors.values():
            view = self._bytes[start : start + tensor.nbytes].view(tensor.dtype).view(shapes.get(tensor, tensor.shape))
            replacements[id(tensor)] = nn.Parameter(view, False) if isinstance(tensor, nn.Parameter) else view
            start += allocation_size(tensor.nbytes)
        twin = copy.deepcopy(experts, replacements)
        for hook in hooks_of(twin):
            hook.remove()
        return twin

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Another thread's work on it may still be queued, on a stream of its own."""
        with self._lock:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(self._released)
            try:
                yield
            finally:
                self._released.record(stream)


class StreamingHook(MethodHook):
    """Around offloaded experts. A call with few tokens, or one that may need gradients, goes on to the CPU."""

    def __init__(self, experts: nn.Module, twin: nn.Module, buffer: _Buffer, least_tokens: int) -> None:
        super().__init__(experts, "forward", buffer.device)
        self.twin: nn.Module | None = twin
        self._buffer, self._least_tokens, self._layout = buffer, least_tokens, _layout(experts)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        pays = len(hidden) >= self._least_tokens and hidden.device == self.device and not torch.is_grad_enabled()
        if not (pays and self.twin and _layout(self.module) == self._layout):  # they may have been cast or expanded
            return self.__wrapped__(*args, **kwargs)
        with self._buffer.reserved():
            _copy_weights(self.module, self.twin)
            return self.twin.forward(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has no buffer."""
        return vars(self) | {"twin": None, "_buffer": None}


def _layout(experts: nn.Module) -> tuple[Any, ...]:
    return tuple((name, tensor.shape, tensor.dtype) for name, tensor in named_tensors(experts))


def _in_tiles(experts: nn.Module) -> dict[Tensor, PackedMatrix]:
    """By their codes, the stacks that a CPU's kernel has rearranged."""
    stacks = (module for module in experts.modules() if isinstance(module, PackedMatrix))
    return {stack.packed.codes: stack for stack in stacks if stack.packed.tile_rows}


def _shapes_in_rows(experts: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    return {codes: (len(codes), stack.packed.rows, -1) for codes, stack in _in_tiles(experts).items()}


def _copy_weights(experts: nn.Module, twin: nn.Module) -> None:
    in_tiles, targets = _in_tiles(experts), dict(named_tensors(twin))
    for name, source in named_tensors(experts):
        target = targets[name]
        target.view(source.shape).copy_(source, non_blocking=True)
        if stack := in_tiles.get(source):  # an expert at a time, which takes little memory
            for expert, codes in enumerate(target):
                codes.copy_(stack.packed.select(expert)._replace(codes=codes.view(source.shape[1:])).in_rows().codes)
