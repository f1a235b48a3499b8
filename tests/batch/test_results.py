import json
import os
from contextlib import closing

import pytest

from spanwise import SpanwiseError
from spanwise.batch.results import Results
from spanwise.batch.rows import Row

ROWS = [Row(line, f"digest {line}", {"prompt": "Hi"}) for line in (1, 2)]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_second_run_is_refused_under_any_name(tmp_path, link):
    with closing(Results(tmp_path / "out", ROWS)):
        getattr(tmp_path / "other", link)(tmp_path / "out")
        with pytest.raises(SpanwiseError, match="another run"):
            Results(tmp_path / "other", ROWS)


def test_dropping_the_errors_keeps_the_link_and_the_lock(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with closing(Results(tmp_path / "link", ROWS)) as results:
        results.add(ROWS[0], {"error": {}})
        results.add(ROWS[1], {"answer": "B"})
    with closing(Results(tmp_path / "link", ROWS)) as results:
        results.drop_errors()
        results.add(ROWS[0], {"answer": "A"})
        with pytest.raises(SpanwiseError, match="another run"):
            Results(tmp_path / "out", ROWS)
    assert [json.loads(line)["answer"] for line in (tmp_path / "out").read_text().splitlines()] == ["B", "A"]


def test_dropping_the_errors_never_exposes_a_private_file(tmp_path, monkeypatch):
    (tmp_path / "out").touch(0o600)
    with closing(Results(tmp_path / "out", ROWS)) as results:
        results.add(ROWS[0], {"error": {}})
    modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(os.fstat(descriptor).st_mode & 0o777))
    with closing(Results(tmp_path / "out", ROWS)) as results:
        results.drop_errors()
    assert (modes, (tmp_path / "out").stat().st_mode & 0o777) == ([0o600], 0o600)


def test_a_full_disk_names_the_file():
    with closing(Results("/dev/full", ROWS)) as results, pytest.raises(SpanwiseError, match=r"disk.*/dev/full.*space"):
        results.add(ROWS[0], {"answer": "A"})
