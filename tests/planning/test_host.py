"""The host's memory, inside a container's limits."""

import psutil
import pytest

from spanwise.config import LoadOptions
from spanwise.hardware import host
from spanwise.planning.host import host_room
from spanwise.utils.units import GiB, MiB


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    swap = psutil.swap_memory()._replace(free=GiB)
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    files = {"max": 1000, "current": 700, "stat": "anon 400\nfile 300\nshmem 100", "swap.max": 50, "swap.current": 20}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{text}\n")
    return tmp_path


def test_a_containers_limits_count(cgroup):
    assert (host.available_memory(), host_room(LoadOptions())) == (500, 530)


def test_without_limits_the_machine_s_memory_counts(cgroup):
    (cgroup / "memory.swap.max").write_text("max\n")
    assert host_room(LoadOptions()) == 500 + GiB
    (cgroup / "memory.max").write_text("max\n")
    assert host.available_memory() > MiB
