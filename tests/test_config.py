import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spanwise
from spanwise.config import LoadOptions, SamplingParams

NEW_OPTIONS = {
    "    trust_remote_code: Annotated": """\
    spare: Annotated[int, Option("Spare.", MODEL, bounds=(0, 9), label="Spare blocks", all_ranks=True)] = 2
""",
    "    seed: Annotated": """\
    typical_p: Annotated[float | None, Option("Typical.", SAMPLING, bounds=(0, 1))] = None
""",
}
PROBE = """
import inspect, json, spanwise
from typer.testing import CliRunner
from spanwise.cli import app
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.protocol.requests import API_DEFAULTS, TextCompletionRequest
from spanwise.server.launching.settings import LaunchSettings, form_fields

print(json.dumps({
    "default": inspect.signature(spanwise.load).parameters["spare"].default,
    "help": " ".join(CliRunner().invoke(app, ["chat", "--help"]).stdout.split()),
    "refusal": CliRunner().invoke(app, ["plan", "m", "--spare", "10"]).stderr,
    "launch": LaunchSettings(spare=5).applied_to(EngineConfig("", LoadOptions()), None).options.as_keywords(),
    "form": [field for field in form_fields() if field["name"] == "spare"],
    "request": TextCompletionRequest(prompt="", typical_p=0.5).sampling_params(API_DEFAULTS)[0].typical_p,
}))
"""


def test_one_declaration_reaches_every_front(tmp_path):
    config = Path(shutil.copytree(Path(spanwise.__file__).parent, tmp_path / "spanwise"), "config.py")
    for before, declaration in NEW_OPTIONS.items():
        config.write_text(config.read_text().replace(before, declaration + before))
    seen = json.loads(
        subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | {"PYTHONPATH": str(tmp_path)})
    )
    assert (seen["default"], seen["launch"], seen["request"]) == (2, {"spare": 5}, 0.5)
    assert "--spare N Spare. Default: 2." in seen["help"]
    assert "--typical-p X Typical." in seen["help"]
    assert "spare must be a whole number from 0 to 9, not 10" in seen["refusal"]
    assert [(field["label"], field["input"]["max"]) for field in seen["form"]] == [("Spare blocks", 9)]


def test_a_host_cache_without_its_unit_is_refused():
    assert [LoadOptions.of(host_cache=size).host_cache for size in (0, "24GiB")] == [0, "24GiB"]
    with pytest.raises(spanwise.SpanwiseError, match="24 B would hold nothing"):
        LoadOptions.of(host_cache="24")


def test_the_spellings_of_transformers_become_spanwise_s():
    given = {"torch_dtype": torch.half, "device_map": "auto", "load_in_4bit": True, "context": 9, "revision": "v2"}
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    expected = {"gpus": "all", "context": 9, "quantization_config": nf4, "dtype": "float16", "revision": "v2"}
    assert LoadOptions.of(**given).as_keywords() == expected


@pytest.mark.parametrize(
    ("make", "given", "said"),
    [
        (LoadOptions.of, {"context": 0}, "context must be a whole number of at least 1, not 0"),
        (LoadOptions.of, {"batch": None}, "batch must be a whole number"),
        (LoadOptions.of, {"images": 1.5}, "images must be a whole number"),
        (LoadOptions.of, {"links": "drect"}, "Did you mean direct"),
        (SamplingParams, {"top_p": float("nan")}, "top_p must be a number from 0 to 1"),
    ],
)
def test_a_bad_value_is_named(make, given, said):
    with pytest.raises(spanwise.SpanwiseError, match=said):
        make(**given)
