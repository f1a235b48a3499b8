import ast
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

import spanwise
from spanwise import patches
from spanwise.patches.base import Patch, SharedPatch

SOURCE = Path(spanwise.__file__).parent


def test_a_patch_that_fails_to_apply_is_tried_again(monkeypatch):
    events = []

    @contextmanager
    def flaky(self):
        events.append("tried")
        if events == ["tried"]:
            raise ImportError
        yield
        events.append("undone")

    monkeypatch.setattr(Patch, "applied", flaky)
    patch = SharedPatch("unused:name")
    with pytest.raises(ImportError):
        patch.hold()
    with patch.held(), patch.held():
        assert events == ["tried", "tried"]
    assert events == ["tried", "tried", "undone"]


def test_the_docs_list_every_patch():
    section = (Path(__file__).parents[1] / "docs" / "internals.md").read_text().split("## Process-wide patches")[1]
    listed = [name for name, value in vars(patches).items() if isinstance(value, Patch | SharedPatch)]
    assert re.findall(r"(?m)^\| `(\w+)` \|", section.partition("\n## ")[0]) == listed


def patches_an_import(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in ("patched", "setattr")]
    return any(ast.unparse(call.args[0]).partition(".")[0] in imported for call in calls)


def test_no_other_package_patches_a_library():
    assert {path.parent.name for path in SOURCE.rglob("*.py") if patches_an_import(path)} == {"patches", "simulator"}
