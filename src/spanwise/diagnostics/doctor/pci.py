"""The two settings of the PCIe bus that most often break copies between GPUs, read from sysfs."""

import re
import struct
from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")
_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_FIRST_EXTENDED, _ACS, _REDIRECTS = 0x100, 0x000D, 0b1100  # of peer requests and of their completions


def iommu_mode(address: str, devices: Path = DEVICES) -> str:
    """The mode of a device's IOMMU group. The kernel's command line doesn't settle it: each group has its own."""
    group = devices / address / "iommu_group"
    try:
        if (devices / address).exists() and not group.is_symlink():
            return "off"
        mode = (group / "type").read_text().strip()
    except OSError:
        return "unknown"
    return {"DMA": "translating", "DMA-FQ": "translating", "identity": "passthrough"}.get(mode, "unknown")


def acs_state(address: str, devices: Path = DEVICES) -> str:
    """Whether a bridge above the device redirects peer traffic. Only root may read that far into its registers."""
    try:
        bridges = [path for path in (devices / address).resolve(strict=True).parents if _ADDRESS.fullmatch(path.name)]
        registers = [(bridge / "config").read_bytes() for bridge in bridges]
    except OSError:
        return "unknown"
    if any(map(_redirects, registers)):
        return "on"
    return "off" if registers and all(len(space) >= _FIRST_EXTENDED for space in registers) else "unknown"


def _redirects(space: bytes) -> bool:
    offset, seen = _FIRST_EXTENDED, set()
    while _FIRST_EXTENDED <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        kind, version_and_next, _, control = struct.unpack_from("<4H", space, offset)
        if kind == _ACS:
            return bool(control & _REDIRECTS)
        offset = version_and_next >> 4
    return False
