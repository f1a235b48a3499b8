import os
from collections import UserDict, namedtuple
from types import SimpleNamespace

import torch

from spanwise.utils.hub_cache import current_snapshot
from spanwise.utils.nested import leaves, map_leaves

Pair = namedtuple("Pair", "first second")


def test_only_the_containers_that_change_are_copied():
    shared, cache = [1, {"a": None}], [torch.ones(1)]
    value = UserDict(pair=Pair(torch.ones(1), shared), cache=cache)
    changed = map_leaves(value, torch.neg, skip_keys={"cache"})
    assert (type(changed), changed["pair"].first.item(), value["pair"].first.item()) == (UserDict, -1, 1)
    assert changed["pair"].second is shared
    assert changed["cache"] is cache
    assert map_leaves(value, torch.neg, within=(tuple,)) is value


def test_objects_are_searched_only_as_deep_as_asked():
    inner = SimpleNamespace(keys=torch.ones(1), module=torch.nn.Linear(1, 1))
    outer = SimpleNamespace(layers=[inner], mask=torch.ones(1))
    assert [len(list(leaves(outer, object_depth=depth))) for depth in range(4)] == [0, 1, 2, 2]


def test_the_snapshot_is_the_main_branch_s_or_the_newest(tmp_path):
    repository = tmp_path / "models--acme--llm"
    for age, name in enumerate(("new", "old")):
        (repository / "snapshots" / name).mkdir(parents=True)
        os.utime(repository / "snapshots" / name, (9 - age, 9 - age))
    assert current_snapshot(repository).name == "new"
    renamed = repository.rename(tmp_path / "run")
    assert current_snapshot(renamed) is None
    (renamed / "refs").mkdir()
    (renamed / "refs" / "main").write_text("old\n")
    assert current_snapshot(renamed).name == "old"
