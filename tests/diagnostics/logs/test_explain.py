import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from diagnostics.logs.wrappings import WRAPPINGS
from spanwise.cli import explain as explain_command
from spanwise.cli.command import command
from spanwise.diagnostics.logs import explain
from spanwise.diagnostics.logs.advice import ADVICE
from spanwise.diagnostics.logs.rules import RULES
from spanwise.findings import SpanwiseError

LOGS = [
    json.loads(line)
    for path in sorted(Path(__file__).parent.glob("*.jsonl"))
    for line in path.read_bytes().splitlines()
]
NAN = "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0"
AMPERE = "RuntimeError: FlashAttention only supports Ampere GPUs or newer."


def causes(log):
    return [finding.cause for finding in explain(log) if finding.severity == "error"]


def run(*arguments, text=None):
    app = typer.Typer()
    app.command()(command(explain_command.explain))
    return CliRunner().invoke(app, list(arguments), input=text)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_first_cause_survives_a_wrapping(wrapping):
    logs = LOGS if wrapping in ("plain", "flattened") else LOGS[list(WRAPPINGS).index(wrapping) % 3 :: 3]
    firsts = [(each, (causes(WRAPPINGS[wrapping](each["log"])) or ["none"])[0]) for each in logs]
    assert [(each["cause"], first, each["log"][:70]) for each, first in firsts if first != each["cause"]] == []


@pytest.mark.parametrize(
    "words",
    [
        "It works on one GPU.",
        "Fails on two cards, fine on one.",
        "No problem with a single 3090.",
        "This doesn't happen with tensor_parallel_size=1.",
        "It only happens with multiple GPUs.",
        "Each card alone is OK but together they crash.",
        "The error goes away if I set CUDA_VISIBLE_DEVICES=1",
        "Single-GPU inference gives correct results.",
        "On one GPU it runs without errors.",
        "单卡正常",
    ],
)
def test_nan_is_a_lost_copy_if_one_gpu_works(words):
    assert causes(f"{words}\n{NAN}") == ["peer-copy"]


@pytest.mark.parametrize(
    "words",
    [
        "Two GPUs. It also fails on one GPU.",
        "Two GPUs, and it doesn't work on a single card either.",
        "Same error with tp=1 as with tp=2.",
        "It happens even on one GPU.",
        "I haven't tried whether it works on one GPU.",
        "It doesn't fit on one GPU, which worked for the 7B.",
        "It worked yesterday on more than one GPU.",
    ],
)
def test_nan_is_an_overflow_otherwise(words):
    assert causes(f"{words}\n{NAN}") == ["fp16-overflow"]


def test_only_an_integer_that_reads_as_floats_is_stale_memory():
    log = "IndexError: index {} is out of bounds for dimension 0 with size 7"
    assert "bfloat16 values" in explain(log.format(4575867776795852673))[0].message
    assert "peer-copy" not in causes(log.format(2**63 - 1))


def test_two_faults_in_one_thread():
    findings = explain(f"{AMPERE}\nI switched to eager attention, and now:\n{NAN}")
    assert [(each.cause, each.severity, each.evidence) for each in findings] == [
        ("attention-unsupported", "error", (AMPERE,)),
        ("fp16-overflow", "error", (NAN,)),
    ]


def test_evidence_from_a_long_line_is_short_and_holds_the_message():
    (line,) = explain("x " * 300_000 + "CUDA out of memory" + " y" * 300_000)[0].evidence
    assert "CUDA out of memory" in line
    assert len(line) < 220


def test_every_rule_has_advice():
    assert {rule.cause for rule in RULES} == set(ADVICE)


@pytest.mark.parametrize(
    ("log", "word"),
    [
        ("", "empty"),
        (" \r\n".encode("utf-16"), "empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (gzip.compress(NAN.encode(), mtime=0), "binary"),
        (bytes(100), "binary"),
    ],
    ids=["empty", "blank", "random", "gzip", "zeros"],
)
def test_what_is_not_a_log_is_refused(log, word):
    with pytest.raises(SpanwiseError, match=rf"error\[usage\].*{word}"):
        explain(log)


def test_the_command_answers_on_standard_output(tmp_path):
    path = tmp_path / "error.log"
    path.write_text(AMPERE, encoding="utf-16")
    for result in (run(str(path)), run("-", text=AMPERE), run(text=AMPERE)):
        assert result.exit_code == 1
        assert result.stdout.startswith("error[attention-unsupported]")
    assert json.loads(run("--json", text=AMPERE).stdout)["findings"][0]["evidence"] == [AMPERE]
    assert run(str(tmp_path / "absent.log")).exit_code == 2


def test_the_command_says_when_it_recognises_nothing():
    result = run("--json", text="all is well")
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"findings": []})
    assert "Nothing in this log is recognised" in result.stderr


def test_torch_is_not_imported():
    code = f"import sys, spanwise.cli.explain; spanwise.explain({NAN!r}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip() == "False"


@pytest.mark.parametrize(
    "log",
    [
        f"模型 {AMPERE} 错误".encode() + b"\xff\xfe\x81",
        ("正在加载模型\n" * 20 + f"{AMPERE} 错误").encode("gbk"),
        f"{AMPERE} 错误".encode("utf-16-le"),
    ],
    ids=["stray bytes", "gbk", "utf-16"],
)
def test_bad_bytes_are_replaced(log):
    assert AMPERE in explain(log)[0].evidence[0]


def test_a_log_in_a_named_encoding_is_quoted_as_it_was_written(tmp_path):
    (tmp_path / "log").write_text(f"{AMPERE} 오류", "cp949")
    findings = json.loads(run(str(tmp_path / "log"), "--encoding", "cp949", "--json").stdout)["findings"]
    assert findings[0]["evidence"] == [f"{AMPERE} 오류"]


def test_curly_quotes():
    log = "cannot import name 'MistralFlashAttention2' from 'transformers.models.mistral'"
    assert explain(log.replace(" '", " \u2018").replace("'", "\u2019"))[0].cause == "version-mismatch"
