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
