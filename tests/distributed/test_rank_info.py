import pytest

from spanwise.config import LoadOptions
from spanwise.distributed import rank_info
from spanwise.engine.config import Rank
from spanwise.planning.gpu_selection import available


@pytest.mark.parametrize(
    ("max_memory", "is_limited"), [(1000, True), ({"cpu": 1000}, True), ({"0": 1000}, False), ({}, False)]
)
def test_a_rank_on_the_cpu_is_held_to_the_cpus_limit(monkeypatch, max_memory, is_limited):
    monkeypatch.setattr(rank_info, "describe_gpus", tuple)
    [cpu] = rank_info._own_gpus(Rank(0, 2, 0, 2, "store"), LoadOptions(max_memory=max_memory))
    room = available(cpu, LoadOptions())
    assert room == 1000 if is_limited else room > 1000
