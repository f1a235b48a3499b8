import subprocess
import sys

import pytest
from typer.testing import CliRunner

from spanwise.cli import app


def test_help_does_not_import_torch():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "spanwise", "--help"], capture_output=True)
    assert b"chat" in run.stdout
    assert b"typer" in run.stderr
    assert b" torch" not in run.stderr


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
