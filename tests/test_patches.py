import ast
import inspect
import pickle
import re
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path

import pytest

import spanwise
from spanwise import patches
from spanwise.patches.base import Patch
from spanwise.utils.override import Override, overrides_of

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
    patch = Patch("unused:name")
    with pytest.raises(ImportError):
        patch.hold()
    with patch.held(), patch.held():
        assert events == ["tried", "tried"]
    assert events == ["tried", "tried", "undone"]


def test_the_docs_list_every_patch():
    section = (Path(__file__).parents[1] / "docs" / "internals.md").read_text().split("## Process-wide patches")[1]
    listed = [name for name, value in vars(patches).items() if isinstance(value, Patch)]
    assert re.findall(r"(?m)^\| `(\w+)` \|", section.partition("\n## ")[0]) == listed


def patches_an_import(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in ("patched", "setattr")]
    return any(ast.unparse(call.args[0]).partition(".")[0] in imported for call in calls)


def test_no_other_package_patches_a_library():
    assert {path.parent.name for path in SOURCE.rglob("*.py") if patches_an_import(path)} == {"patches", "simulator"}


def replacements_in(path):
    """The attributes of other objects to which a function is assigned."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    defined -= {node.arg for node in nodes if isinstance(node, ast.arg)}

    def is_function(value):
        return re.match(r"lambda\b|(partial|MethodType)\(", text := ast.unparse(value)) or text in defined

    for node in nodes:
        if isinstance(node, ast.Assign):
            sides = node.targets[0], node.value
            is_paired = all(isinstance(each, ast.Tuple) for each in sides)
            pairs = zip(*(each.elts for each in sides), strict=False) if is_paired else [sides]
            changes = [(ast.unparse(target), value) for target, value in pairs]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("patched", "setattr"):
            owner = ast.unparse(node.args[0])
            changes = [(f"{owner}.{each.arg}", each.value) for each in node.keywords]
            changes += [(f"{owner}.?", value) for value in node.args[2:]]
        else:
            continue
        for target, value in changes:
            is_attribute = re.fullmatch(r"(?!self\.\w+$)[\w.]+\.[\w?]+|vars\(.*\]", target)
            if is_attribute and (is_function(value) or target.endswith(".forward")):
                yield target.replace("[", ".[")


def test_only_an_override_replaces_an_objects_method():
    """`sitecustomize` can't import Spanwise, and `own_code_support` adapts the classes of a model's own code."""
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name not in ("patches", "simulator", "site")]
    callbacks = {"unpack_if_targeted"}  # and every field that is declared with a type
    callbacks.update(*(re.findall(r"(?m)^ +(?:self\.)?(\w+): .*Callable", path.read_text()) for path in paths))
    found = [(path, *target.rsplit(".", 1)) for path in paths for target in replacements_in(path)]
    found = [(path.name, owner, name) for path, owner, name in found if (path.parent.name, owner) != ("legacy", "cls")]
    assert [each for each in found if each[-1] not in callbacks - {"forward"}] == []


class Greeter:
    def greet(self, name):
        return name


class Suffix(Override):
    def __init__(self, greeter, letter):
        super().__init__(greeter, "greet")
        self.letter = letter

    def __call__(self, name):
        return self.__wrapped__(name) + self.letter


@pytest.mark.parametrize("order", list(permutations("abc")), ids="".join)
def test_overrides_are_removed_in_any_order(order):
    greeter, left = Greeter(), "abc"
    overrides = {letter: Suffix(greeter, letter) for letter in left}
    for letter in order:
        assert greeter.greet("") == left
        overrides[letter].remove()
        left = left.replace(letter, "")
    assert vars(greeter) == {}


def test_an_override_keeps_the_signature_and_is_pickled_with_its_object():
    greeter = Greeter()
    with Override(greeter, "greet", "{}!".format):
        assert str(inspect.signature(greeter.greet)) == "(name)"
        copy = pickle.loads(pickle.dumps(greeter))
    assert (greeter.greet("a"), copy.greet("a")) == ("a", "a!")
    [override] = overrides_of(copy)
    override.remove()
    assert copy.greet("a") == "a"
