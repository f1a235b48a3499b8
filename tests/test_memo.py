"""Measurements on disk are never wrong, whatever becomes of their folder."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from spanwise.utils import memo
from spanwise.utils.memo import Memo


def root():
    with memo.remembering():
        return memo.root()


def test_a_value_is_measured_once_for_each_key(tmp_path):
    first = Memo(tmp_path / "new").under("model", {"batch": 1}, tmp_path)
    assert [first.get(lambda: [1.5, True]), first.get(pytest.fail)] == [[1.5, True]] * 2
    assert Memo(tmp_path / "new").under("model", {"batch": 2}, tmp_path).recall() is None


def test_neither_a_failure_nor_what_has_an_object_in_its_key_is_kept(tmp_path):
    assert Memo(tmp_path).under("chunks").get(lambda: False) is False
    assert Memo(tmp_path).under(object()).under("more").get(lambda: 1) == 1
    assert Memo(tmp_path).under("large").get(lambda: "x" * 10**5) == "x" * 10**5
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: "[" * 20_000,
        lambda text: "\udcff",
        lambda text: text.replace('"value":12345', '"value":12'),
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
    ],
)
def test_a_damaged_entry_is_measured_again(tmp_path, damage):
    (entry := Memo(tmp_path).under("peak")).keep(12345)
    [path] = tmp_path.iterdir()
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert (entry.get(lambda: 7), entry.recall()) == (7, 7)


def test_a_folder_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "file").touch()
    assert Memo(tmp_path / "file" / "folder").under("peak").get(lambda: 7) == 7


def test_a_reader_never_sees_half_of_what_others_write(tmp_path):
    def write_and_read(number):
        entry.keep([number] * 2000)
        return len(set(entry.recall()))

    entry = Memo(tmp_path).under("peak")
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_and_read, range(100))) == {1}
    assert len([*tmp_path.iterdir()]) == 1


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 8)
    (tmp_path / "notes.json").touch()
    entries = [Memo(tmp_path).under(number) for number in range(9)]
    for age, entry in enumerate(entries[:8]):
        entry.keep(True)
        os.utime(tmp_path / f"{entry.key}.json", (age, age))
    entries[0].recall()
    entries[8].keep(True)
    assert [number for number, entry in enumerate(entries) if entry.recall()] == [0, 4, 5, 6, 7, 8]
    assert (tmp_path / "notes.json").exists()


def test_the_folder_follows_the_variables(tmp_path, monkeypatch):
    assert not root(), "the tests must not use the user's cache"
    monkeypatch.setenv("SPANWISE_CACHE", str(tmp_path))
    assert (root().folder, bool(memo.root())) == (tmp_path / "measurements", False)
    monkeypatch.delenv("SPANWISE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert root().folder == tmp_path / "spanwise" / "measurements"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert root().folder == Path.home() / ".cache" / "spanwise" / "measurements"


def test_other_software_or_settings_have_other_keys(tmp_path, monkeypatch):
    (own := tmp_path / "spanwise" / "utils" / "memo.py").parent.mkdir(parents=True)
    own.touch()
    monkeypatch.setenv("SPANWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(memo, "__file__", str(own))
    monkeypatch.setattr(memo, "software", memo.software.__wrapped__)
    monkeypatch.setattr(memo, "_apart", "")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    changes = [
        lambda: own.write_text("edited = True"),
        (tmp_path / "torch-9.0.dist-info").mkdir,
        lambda: monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:21"),
        lambda: memo.set_apart("simulated"),
    ]
    for change in changes:
        before = root()
        assert root() == before
        change()
        assert root() != before
