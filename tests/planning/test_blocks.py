from torch import nn

import tiny
from spanwise.planning.blocks import complete_map, find_blocks, named_tensors


def layer():
    return nn.Sequential(nn.Linear(2, 2), nn.GELU())


def names(model):
    return [block.name for block in find_blocks(model)]


def test_blocks_come_from_the_tree_and_nothing_else_is_one():
    model = nn.Module()
    model.tower = nn.Sequential(layer(), layer())
    model.projector = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))
    model.heads = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    model.stage1, model.stage2 = layer(), layer()
    model.only = nn.ModuleList([nn.ModuleList([layer(), layer()])])
    assert names(model) == ["tower.0", "tower.1", "stage1", "stage2", "only.0.0", "only.0.1"]
    assert [block.ends_stack for block in find_blocks(model)] == [False, True] * 3


def test_a_map_covers_every_tensor_exactly_once():
    model = tiny.tiny_model()
    model.model.bare = nn.Parameter(model.lm_head.weight[0])
    device_map = complete_map(model, {name: 1 + index // 4 for index, name in enumerate(names(model))}, main_device=2)
    for name, _ in named_tensors(model):
        assert sum(f"{name}.".startswith(f"{key}.") for key in device_map) == 1
    assert next(iter(device_map.values())) == device_map["model.bare"] == device_map["lm_head"] == 2
