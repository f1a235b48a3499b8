import json
import os
import shutil
import subprocess
import sys

import pytest

import tiny
from support import preloaded
from support.servers import serving, wait_for

pytestmark = pytest.mark.slow


def test_killed_and_rerun_it_has_every_row_once(llama_folder, tmp_path):
    rows = [json.dumps({"id": f"q{n}", "prompt": f"Question {n}", "max_tokens": 4 + n % 9}) for n in range(900)]
    rows[1:4] = ["{broken", "", '{"messages": [{"role": "user", "content": "é"}]}']
    rows[-2] = '{"prompt": "x", "image": "absent.png"}'
    os.mkfifo(tmp_path / "absent.png")  # which the first run would wait at for ever, so it can't end before the kill
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join(rows), "utf-8-sig")
    arguments = ["batch", llama_folder, source, "-o", output, "--max-new-tokens", "4"]
    with subprocess.Popen([sys.executable, *preloaded.spanwise(), *arguments], stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 10)
        first.kill()
    (tmp_path / "absent.png").unlink()
    before = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    assert before.count(b"\n") < 899
    output.write_bytes(before + b'{"version": 1, "li')

    assert tiny.spanwise_command(*arguments).returncode == 0
    assert output.read_bytes().startswith(before)
    records = sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda record: record["line"])
    assert [record["line"] for record in records] == [1, 2, *range(4, 901)]
    assert [record["line"] for record in records if "error" in record] == [2, 899]
    assert "absent.png" in records[-2]["error"]["message"]
    assert (records[-1]["id"], records[-1]["usage"]["completion_tokens"]) == ("q899", 12)

    finished = output.read_bytes()
    source.write_text("\n".join(reversed(rows)))
    for target, said in ((output, "another input"), (source, "isn't the output")):
        refused = tiny.spanwise_command("batch", llama_folder, source, "-o", target)
        assert (refused.returncode, said in refused.stderr) == (2, True)
    assert output.read_bytes() == finished


def batch(model, folder, rows, *flags):
    """The command's result, and the output's records by line."""
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = folder / "out.jsonl"
    run = tiny.spanwise_command("batch", model, folder / "in.jsonl", "-o", output, "--temperature", "0", *flags)
    return run, sorted(map(json.loads, output.read_bytes().splitlines()), key=lambda record: record["line"])


def test_a_row_gets_the_answer_that_the_server_gives(tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.CHATML
    model = tiny.save(tmp_path / "model", tokenizer=tiny.byte_tokenizer(template))
    settings = [
        {},
        {"max_completion_tokens": 3},
        {"frequency_penalty": -2, "presence_penalty": -2},
        {"logit_bias": {"70": 100}},
        {"n": 2, "temperature": 1, "seed": 1},
        {"tools": [{"type": "function", "function": {"name": "tide"}}]},
    ]
    plain = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 20, "temperature": 0}
    bodies = [plain | each for each in settings]
    with serving(model) as server:
        replies = [server.call("/v1/chat/completions", body | {"model": "model"}).json() for body in bodies]
    expected = [[choice["message"]["content"] for choice in reply["choices"]] for reply in replies]
    assert len(set(map(tuple, expected))) == len(settings)

    rows = [body | {"user": 7, "category": "mine"} for body in bodies]
    rows += [{"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": body} for body in bodies]
    _, (*records, misspelt) = batch(model, tmp_path, [*rows, {"messages": [{"role": "user", "text": "Hi"}]}])
    answers = [[each["message"]["content"] for each in r.get("choices", ())] or [r["answer"]] for r in records]
    assert answers == expected * 2
    assert records[-1]["custom_id"] == "x"
    assert "content" in misspelt["error"]["message"]


def test_a_file_does_not_mix_models_or_settings_unless_told_to(llama_folder, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.tiny_model(initializer_range=0.5))
    retemplated = tiny.save(tmp_path / "retemplated", tokenizer=tiny.byte_tokenizer("{{ messages[0].content }}"))
    rows = [{"prompt": str(number), "max_tokens": 2} for number in range(3)]
    _, first = batch(llama_folder, tmp_path, rows[:1])
    for model, flags, said in (
        (other, (), str(llama_folder)),
        (retemplated, (), "not of"),
        (llama_folder, ("--top-k", "5"), "--top-k"),
    ):
        refused, records = batch(model, tmp_path, rows, *flags)
        assert (refused.returncode, records, said in refused.stderr) == (2, first, True)
    moved = shutil.copytree(llama_folder, tmp_path / "moved")
    assert batch(moved, tmp_path, rows[:2])[0].returncode == 0
    _, records = batch(other, tmp_path, rows, "--allow-mixed")
    assert [record["model"] for record in records] == [str(llama_folder), str(moved), str(other)]


def test_errors_are_tried_again_only_when_asked(llama_folder, tmp_path):
    rows = [{"prompt": "A", "max_tokens": 2}, {"prompt": "B" * 100, "max_tokens": 2}]
    _, first = batch(llama_folder, tmp_path, rows, "--context", "64")
    assert first[1]["error"]["cause"] == "context-overflow"
    assert batch(llama_folder, tmp_path, rows)[1] == first
    rows[1]["prompt"] = "B"
    _, records = batch(llama_folder, tmp_path, rows, "--retry-errors")
    assert (len(records), records[0], records[1]["usage"]["completion_tokens"]) == (2, first[0], 2)


def test_in_stages_it_gives_one_process_s_answers(llama_folder, tmp_path):
    rows = [{"prompt": "Hi" * number, "max_tokens": 6} for number in range(1, 9)]
    _, expected = batch(llama_folder, tmp_path, rows)
    (tmp_path / "out.jsonl").unlink()
    run, records = batch(llama_folder, tmp_path, rows, "--stages", "2")
    assert (records, "2 stages" in run.stderr) == (expected, True)
