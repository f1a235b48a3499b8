import pytest

import tiny
from spanwise.server.launching.damage import DamageRecord
from spanwise.server.launching.folders import find_models


@pytest.mark.parametrize(
    ("pattern", "content", "said"),
    [
        ("model-00002-*", None, "it lacks model-00002-"),
        ("model-00001-*", "version https://git-lfs.github.com/spec/v1", "can't be read whole"),
        ("*.index.json", "[]", "index of its weights"),
        ("*.safetensors", None, "no weights"),
        ("config.json", "{", "config.json"),
    ],
)
def test_damage_is_seen_without_a_plan(tmp_path, pattern, content, said):
    folder, record = tiny.save(tmp_path / "model", max_shard_size="200KB"), DamageRecord()
    assert record.of(find_models(tmp_path)["model"]) is None
    for file in list(folder.glob(pattern)):
        file.unlink() if content is None else file.write_text(content)
    assert said in DamageRecord().of(find_models(tmp_path)["model"])
