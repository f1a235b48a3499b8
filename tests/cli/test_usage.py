import json
import subprocess
import sys
from importlib import metadata

import pytest
import typer
from typer.testing import CliRunner

from spanwise.cli import app


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "spanwise", "--help"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert b"chat" in run.stdout
    assert b" torch" not in run.stderr
    assert imported & {"typer", "transformers", "fastapi", "pydantic", "PIL", "yaml", "numpy"} == {"typer"}


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"spanwise {metadata.version('spanwise')}\n"


@pytest.mark.parametrize(("name", "images"), [("serve", 4), ("batch", 4), ("chat", 1), ("plan", 1), ("run", 1)])
def test_help_has_whole_flags_and_the_command_s_own_defaults(name, images):
    text = CliRunner().invoke(app, [name, "--help"], terminal_width=50).stdout
    words = text.replace(",", " ").split()
    options = [each for each in typer.main.get_command(app).commands[name].params if each.param_type_name == "option"]
    assert [flag for option in options for flag in option.opts if flag not in words] == []
    assert f"Pictures in a prompt. Default: {images}." in " ".join(words)
    assert "<bool>" not in text


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("m --simulate 2xRTX4099", "RTX4099"),
        ("m --simulate T4 --fault peer-gone", "peer-gone"),
        ("m --fault peer-zeros", "--simulate"),
        ("m --image nowhere.png", "nowhere.png"),
        ("m --gpus 0,one", "0,one"),
        ("m --gpus 1,1", "GPU 1"),
        ("m --max-gpu-memory plenty", "plenty"),
        ("m --temperature -1", "temperature"),
        ("m --conv-template vicunna", "vicunna"),
        ("m --dtype float8", "float8"),
        ("", "MODEL"),
    ],
)
def test_bad_usage_is_named(arguments, named):
    result = CliRunner().invoke(app, ["chat", *arguments.split()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert named in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "serve m --adapter a --adapter b",
        "chat m --tokenizer=a --tokenizer=b",
        "chat m --chat-template chatml --conv-template vicuna",
        "chat m --prompt a --prompt b",
        "plan --model-path a --model-path b",
        "plan m --speculate a --speculate b",
        "plan m --revision a --revision b",
        "run --device-map a --device-map b script.py",
        "batch m rows.jsonl --output a --output b",
        "serve --models-dir a --models-dir b",
        "serve m --api-key a --api-key b",
    ],
)
def test_a_flag_that_names_something_is_given_once(arguments):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2
    assert "is given 2 times" in result.stderr


def test_a_repeated_flag_is_a_finding_in_json():
    result = CliRunner().invoke(app, ["plan", "m", "--adapter", "a", "--adapter", "b", "--json"])
    [finding] = json.loads(result.stdout)["findings"]
    assert (finding["cause"], finding["message"].split()[0]) == ("usage", "--adapter")


def test_numbers_lists_and_a_script_s_own_flags_may_repeat():
    commands = typer.main.get_command(app).commands
    repeats = "--context", "8", "--context", "9", "--stop", "a", "--stop", "b"
    chat = commands["chat"].make_context("chat", ["m", *repeats]).params
    assert (chat["context"], list(chat["stop"])) == (9, ["a", "b"])
    run = commands["run"].make_context("run", ["script.py", "--tokenizer", "a", "--tokenizer", "b"]).params
    assert not run.get("tokenizer")
