"""A flash_attn package that imports anywhere and fails when called below Ampere, as the real one does."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from spanwise.compat.stand_ins import flash
from spanwise.simulator.rig import Rig

_VERSION = "2.6.3"
_FILES = {
    "flash_attn/__init__.py": f"from .flash_attn_interface import *\n__version__ = {_VERSION!r}\n",
    "flash_attn/flash_attn_interface.py": f"from {__name__} import KERNELS as _KERNELS\nglobals().update(_KERNELS)\n",
    "flash_attn/bert_padding.py": "from spanwise.compat.stand_ins.padding import *\n",
    f"flash_attn-{_VERSION}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {_VERSION}\n",
    f"flash_attn-{_VERSION}.dist-info/top_level.txt": "flash_attn\n",
}
_rigs: list[Rig] = []


def _kernel(compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        query = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        if not query.is_cuda:
            raise RuntimeError("q must be on CUDA")
        if torch.cuda.get_device_capability(query.device) < (8, 0):
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if query.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        if query.shape[-1] > 256:
            raise RuntimeError("FlashAttention forward only supports head dimension at most 256")
        _rigs[-1].flash_calls[query.get_device()] += 1
        return compute(*args, **kwargs)

    return kernel


KERNELS = {name: _kernel(getattr(flash, name)) for name in flash.__all__}


@contextmanager
def installed_flash_attn(rig: Rig) -> Iterator[None]:
    """Real files with real metadata, because that is what libraries look for."""
    folder = Path(rig.config.scratch, "packages")
    if rig.config.claim("flash_attn"):
        for name, text in _FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    before = _unimport()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    _rigs.append(rig)
    try:
        yield
    finally:
        _rigs.pop()
        sys.path.remove(str(folder))
        _unimport()
        sys.modules.update(before)


def _unimport() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "flash_attn"}
