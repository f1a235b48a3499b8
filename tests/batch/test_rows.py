"""A file of each format gives the same rows, however it was saved."""

import csv
import io
import json

import pytest

from spanwise import SpanwiseError
from spanwise.batch.rows import read_rows

ROWS = [
    {"id": "007", "prompt": 'Où est le café; ou, le "thé" ?', "max_tokens": 5, "temperature": 0.5, "note": "mine"},
    {"id": "b", "prompt": "Two\nlines\tand a tab"},
]


def table(delimiter, decimal=".", **dialect):
    writer = csv.DictWriter(file := io.StringIO(), ROWS[0], delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return file.getvalue().replace("0.5", f"0{decimal}5")


FORMATS = {
    "lines.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "commas.csv": table(","),
    "quoted.csv": table(",", quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";", decimal=","),
    "excel.csv": "sep=;\n" + table(";").replace("id;prompt;max_tokens", "ID;Prompt;Max tokens") + ";;;;\n",
    "tabs.txt": table("\t"),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_way_of_saving(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMATS[name], encoding, newline=newline)
    named = encoding if encoding in ("utf-16-le", "cp1252") else None
    assert [row.fields for row in read_rows(tmp_path / name, named)] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("in.csv", "question\nWhy?", "no column called prompt"),
        ("in.csv", "question,category\nWhy?,chat\nWrite one,prompt\nHow?,chat", "no column called prompt"),
        ("in.csv", "prompt,prompt\na,b", "more than one column"),
        ("in.csv", "prompt,photo,photo\na,b.png,c.png", "more than one column"),
        ("in.csv", 'id,prompt\n1,"Why?\n2,How?', "line 3"),
        ("in.json", '[{"prompt": "a"},', "not a valid JSON array"),
        ("in.jsonl", "\n", "no rows"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(SpanwiseError, match=said):
        read_rows(tmp_path / name)


def test_a_comma_without_quotes_does_not_shorten_the_prompt(tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n1,Hello, world\n2,Hello")
    assert [bool(row.problem) for row in read_rows(tmp_path / "in.csv")] == [True, False]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        *(("max_tokens", cell, 1200) for cell in ("1,200", "1.200", "1\N{NO-BREAK SPACE}200", "1200,00")),
        ("max_tokens", "2.000", None),
        ("temperature", "5,00E-01", 0.5),
    ],
)
def test_numbers_as_spreadsheets_show_them(tmp_path, column, cell, value):
    (tmp_path / "in.csv").write_text(f"prompt;{column}\nHi;{cell}", "utf-8")
    [row] = read_rows(tmp_path / "in.csv")
    assert (None if row.problem else row.fields[column]) == value


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("prompt,stop\n    return x, END", {"prompt": "    return x", "stop": " END"}),
        ('id, prompt, stop\n1, "Hi, you", "\n"', {"id": "1", "prompt": "Hi, you", "stop": "\n"}),
        ("Prompt,\nid,prompt\n1,Hi", {"id": "1", "prompt": "Hi"}),
        ("[no],prompt,thinking\n1,Hi,FALSE", {"[no]": "1", "prompt": "Hi", "thinking": False}),
    ],
)
def test_a_cell_is_read_as_it_was_meant(tmp_path, text, fields):
    (tmp_path / "in.csv").write_text(text)
    assert [row.fields for row in read_rows(tmp_path / "in.csv")] == [fields]
