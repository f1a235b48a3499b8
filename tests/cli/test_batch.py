import json
import subprocess
import sys

import pytest

import tiny
from support.servers import wait_for

pytestmark = pytest.mark.slow


def test_killed_and_rerun_it_has_every_row_once(llama_folder, tmp_path):
    rows = [json.dumps({"id": f"q{n}", "prompt": f"Question {n}", "max_tokens": 4 + n % 9}) for n in range(900)]
    rows[:4] = [
        "{broken",
        '{"prompt": "x", "image": "absent.png"}',
        "",
        '{"messages": [{"role": "user", "content": "é"}]}',
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join(rows), "utf-8-sig")
    arguments = ["batch", llama_folder, source, "-o", output, "--max-new-tokens", "4"]
    with subprocess.Popen([sys.executable, "-m", "spanwise", *arguments], stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 10)
        first.kill()
    before = output.read_bytes()
    assert before.count(b"\n") < 899
    output.write_bytes(before + b'{"version": 1, "li')

    assert tiny.spanwise_command(*arguments).returncode == 0
    assert output.read_bytes().startswith(before)
    records = sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda record: record["line"])
    assert [record["line"] for record in records] == [1, 2, *range(4, 901)]
    assert ["error" in record for record in records] == [True, True] + [False] * 897
    assert "absent.png" in records[1]["error"]["message"]
    assert (records[-1]["id"], records[-1]["usage"]["completion_tokens"]) == ("q899", 12)

    finished = output.read_bytes()
    source.write_text("\n".join(reversed(rows)))
    for target, said in ((output, "another input"), (source, "isn't the output")):
        refused = tiny.spanwise_command("batch", llama_folder, source, "-o", target)
        assert (refused.returncode, said in refused.stderr) == (2, True)
    assert output.read_bytes() == finished
