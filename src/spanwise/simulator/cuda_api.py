"""`torch.cuda`'s functions, for virtual GPUs."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from spanwise.simulator import memory
from spanwise.simulator.graphs import virtual_graphs
from spanwise.simulator.nvml import uuid_of
from spanwise.simulator.rig import Rig
from spanwise.simulator.streams import virtual_streams
from spanwise.utils.scoped import patched


@contextmanager
def described_gpus(rig: Rig) -> Iterator[None]:
    """Patch the queries that put no tensor on a GPU. These work on any build of PyTorch."""

    def properties(device: Any = None) -> SimpleNamespace:
        index = rig.index(device)
        card = rig.cards[index]
        return SimpleNamespace(
            name=card.name,
            total_memory=card.memory,
            major=card.capability[0],
            minor=card.capability[1],
            uuid=uuid_of(index).removeprefix("GPU-"),
            is_integrated=int(card.unified),
            is_multi_gpu_board=0,
            warp_size=32,
            # Libraries read these to tune their kernels. They are the same for every card.
            multi_processor_count=84,
            max_threads_per_multi_processor=1536,
            memory_bus_width=384,
            memory_clock_rate=round(card.peaks.bandwidth * 1e6 / (2 * 384 / 8)),  # in kHz, for the card's bandwidth
        )

    def mem_get_info(device: Any = None) -> tuple[int, int]:
        """With unified memory, the page cache counts as used. Here it has half of whatever is free."""
        index = rig.index(device)
        return rig.free_memory(index) // (2 if rig.cards[index].unified else 1), rig.cards[index].memory

    def arch_list() -> list[str]:
        flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
        return flags.split() if flags else []

    with patched(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: len(rig.cards),
        current_device=rig.index,
        _exchange_device=rig.switch,
        _maybe_exchange_device=partial(rig.switch),
        get_arch_list=arch_list,
        get_device_properties=properties,
        get_device_name=lambda device=None: properties(device).name,
        get_device_capability=lambda device=None: rig.cards[rig.index(device)].capability,
        is_bf16_supported=lambda including_emulation=True: including_emulation or properties().major >= 8,
        mem_get_info=mem_get_info,
        can_device_access_peer=lambda device, peer_device: rig.index(device) != rig.index(peer_device),
    ):
        yield


@contextmanager
def usable_gpus(rig: Rig) -> Iterator[None]:
    """Patch the rest of `torch.cuda`: the current device, memory statistics, streams, graphs and random state."""

    if torch.__version__ < "2.9":  # at import, its compiler insists on the real classes for streams and events
        importlib.import_module("torch._dynamo")

    def set_device(device: Any) -> None:
        rig.switch(device if isinstance(device, int) else rig.index(device))

    def live(device: Any = None) -> int:
        return rig.live_memory[rig.index(device)]

    def peak(device: Any = None) -> int:
        return rig.peak_memory[rig.index(device)]

    def reset_peak(device: Any = None) -> None:
        rig.peak_memory[rig.index(device)] = live(device)

    def stats(device: Any = None) -> dict[str, int]:
        kinds, moments = ("allocated", "reserved", "active"), {"current": live(device), "peak": peak(device)}
        sizes = {f"{kind}_bytes.all.{moment}": size for kind in kinds for moment, size in moments.items()}
        return sizes | {"num_ooms": rig.out_of_memory_errors[rig.index(device)]}

    def copy_storage(storage: Any, *, device: Any = None, non_blocking: bool = False) -> torch.UntypedStorage:
        """Stands in wherever PyTorch would ask CUDA's allocator for a bare storage: `deepcopy`, `torch.load`."""
        as_bytes = memory.on_gpu if storage.device.type == "cuda" else lambda _, like: like
        host = memory.host_storage(storage) if storage.device.type == "cuda" else storage
        tensor = as_bytes(storage, torch.empty(0, dtype=torch.uint8, device=host.device).set_(host))
        return tensor.to(device or storage.device, copy=True).untyped_storage()

    def set_sync_debug_mode(mode: int | str) -> None:
        rig.sync_debug_mode = ("default", "warn", "error").index(mode) if isinstance(mode, str) else mode

    shared = {
        "synchronize": lambda device=None: rig.wait(rig.index(device)),
        "empty_cache": lambda: None,
        "memory_allocated": live,
        "memory_reserved": live,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "memory_stats": stats,
        "reset_peak_memory_stats": reset_peak,
    }
    random = {  # Random numbers come from the CPU's generator, so a seed gives the CPU's samples.
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "initial_seed": lambda: torch.initial_seed(),  # torch.compile tells these functions apart by identity
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    with virtual_streams(rig), virtual_graphs(rig), ExitStack() as stack:
        stack.enter_context(
            patched(
                torch.cuda,
                **shared,
                init=lambda: None,
                _lazy_init=lambda: None,
                _lazy_call=lambda *_, **__: None,
                set_device=set_device,
                ipc_collect=lambda: None,
                reset_max_memory_allocated=reset_peak,
                set_sync_debug_mode=set_sync_debug_mode,
                get_sync_debug_mode=lambda: rig.sync_debug_mode,
                is_current_stream_capturing=lambda: torch.cuda.current_stream().is_capturing(),
                **random,
            )
        )
        stack.enter_context(patched(torch.cuda.random, **random, device_count=torch.cuda.device_count))
        if hasattr(torch, "accelerator"):
            twins: dict[str, Any] = shared | {
                "is_available": torch.cuda.is_available,
                "device_count": torch.cuda.device_count,
                "current_stream": torch.cuda.current_stream,
                "current_device_index": rig.index,
                "set_device_index": set_device,
                "device_index": torch.cuda.device,
                "get_memory_info": torch.cuda.mem_get_info,
            }
            # torch.compile tells these functions from torch.cuda's by identity.
            stack.enter_context(patched(torch.accelerator, **{name: partial(twin) for name, twin in twins.items()}))
        stack.enter_context(patched(torch.Tensor, new_tensor=_new_tensor))
        stack.enter_context(patched(torch.UntypedStorage, clone=copy_storage, to=copy_storage))
        stack.enter_context(patched(torch, Generator=_Generator, _use_cudnn_rnn_flatten_weight=lambda: False))
        yield


def _new_tensor(like: torch.Tensor, data: Any, **options: Any) -> torch.Tensor:
    """PyTorch makes `like`'s GPU the current one for this, in C++, where a switch of devices does nothing here."""
    return torch._C.TensorBase.new_tensor(like, data, **options | {"device": options.get("device", like.device)})


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """Makes a generator for the CPU, where the virtual kernels draw their numbers, whatever device is named."""

    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator()
