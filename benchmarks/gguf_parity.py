"""GGUF files in Spanwise and in llama.cpp: the same token ids, and the same perplexity.

    python -m benchmarks.gguf_parity FOLDER_OF_LLAMA_TOKENIZE FILE... [--text FILE] [--windows 4]

Ids are compared on random text of many kinds. Perplexity is computed as llama-perplexity does it: the text is cut into
windows of 512 tokens, and the second half of each is scored. Both programs have their defaults. With `--windows 0`,
a file needs no weights, like those in llama.cpp's folder `models`.
"""

import argparse
import json
import math
import pydoc_data.topics
import random
import re
import subprocess
import tempfile
import time
from difflib import SequenceMatcher
from pathlib import Path

import torch
import transformers

import spanwise
from spanwise.checkpoint.gguf.header import read_header
from spanwise.checkpoint.gguf.tokenizer import tokenizer_from
from spanwise.checkpoint.source import Source

WINDOW, TOLERANCE = 512, 0.01
PIECES = [
    *("The", "quick", "fox", "HTTPServer", "camelCaseName", "snake_case", "McDonald", "UPPER", "a", "I"),
    *("don't", "I'll", "WE'VE", "they're", "it's", "O'Neil", "'d", "'", "\u2019s", "rock'n'roll"),
    *("7", "42", "2024", "1234567", "3.14159", "1,000,000", "0x1F", "1e-9", "\u00bd", "\u0663\u0664", "\uff11\uff12"),
    *("def f(x):", "return x**2", "if (a != b) {", "};", "</div>", "a[i]+=1", "// note", "#include <stdio.h>", "->"),
    *("https://example.org/a?b=c&d", "C:\\new\\table", "$5", "100%", "`code`", "~/.bashrc", '{"key": [1, 2]}'),
    *("...", "!!!", "?", ",", ".", "---", "(", ")", "\u2014", "\u2026", "\u201cquoted\u201d", "\u00a9", "\u20ac", "/"),
    *("你好世界", "。", "日本語のテキスト", "カタカナ", "한국어", "Привет", "Ελληνικά", "مرحبا", "שלום", "ภาษาไทย"),
    *("नमस्ते", "தமிழ்", "Việt", "naïve", "Straße", "İstanbul", "e\u0301", "a\u0308\u0323", "\u0301", "\U00020bb7"),
    *("\U0001f600", "\U0001f44d\U0001f3fd", "\U0001f468\u200d\U0001f469\u200d\U0001f467", "\u2764\ufe0f", "\u200b"),
]
GAPS = [*[" "] * 12, *[""] * 6, "  ", "   ", " " * 9, " " * 37, "\t", "\t\t", "\u00a0", "\u3000"]
GAPS += ["\n", "\n", "\n\n", "\n" * 5, "\r\n", " \n", "\n    ", "\n\t", " \n \n "]


def varied_text(pieces, markers=(), seed=0):
    choose = random.Random(seed).choice
    return "".join(choose([*PIECES, *markers]) + choose(GAPS) for _ in range(pieces))


def their_ids(programs, file, text):
    command = [programs / "llama-tokenize", "--model", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def compare_ids(programs, file, tokenizer, text):
    """Returns whether they are equal, and prints the first differences."""
    ours, theirs = tokenizer.encode(text), their_ids(programs, file, text)
    print(f"  {len(theirs):,} ids: {'equal' if ours == theirs else 'DIFFERENT'}")
    if ours != theirs:
        start = next(at for at, pair in enumerate(zip([*ours, 0], [*theirs, -1], strict=False)) if len({*pair}) > 1)
        near = [tokenizer.convert_ids_to_tokens(ids[start : start + 1500]) for ids in (ours, theirs)]
        changes = [each[1:] for each in SequenceMatcher(None, *near).get_opcodes() if each[0] != "equal"]
        for first, last, their_first, their_last in changes[:3]:
            print(f"    {near[0][first:last][:8]} for llama.cpp's {near[1][their_first:their_last][:8]}")
    return ours == theirs


def their_perplexity(programs, file, text, windows):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_text(text, "utf-8")
        flags = ["--ctx-size", WINDOW, "--chunks", windows, "--threads", torch.get_num_threads(), "--no-escape"]
        command = [programs / "llama-perplexity", "--model", file, "--file", path, *map(str, flags)]
        log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])


@torch.no_grad()
def perplexity(model, tokenizer, text, windows):
    ids, opening = torch.tensor(tokenizer.encode(text)), tokenizer.encode("")[:1]
    losses = []
    for window in ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)[:windows]:
        if opening == [tokenizer.bos_token_id]:
            window[0] = tokenizer.bos_token_id
        logits = model(window[None], use_cache=False).logits[0, WINDOW // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), window[WINDOW // 2 + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def compare(programs, file, text, windows):
    metadata = read_header(Source.locate(file.parent, {}), file.name).metadata
    start = time.process_time()
    tokenizer = tokenizer_from(metadata, file.name)
    print(f"{file.name}: {len(tokenizer):,} tokens, built in {time.process_time() - start:.1f} s")
    markers = [str(token) for token in tokenizer.added_tokens_decoder.values()][:4]
    is_same = compare_ids(programs, file, tokenizer, varied_text(10_000, markers) + text)
    if not windows:
        return is_same
    model, tokenizer = spanwise.load(file)
    ours, theirs = perplexity(model, tokenizer, text, windows), their_perplexity(programs, file, text, windows)
    print(f"  perplexity {ours:.4f} in {model.dtype}, llama.cpp's {theirs:.4f}: {ours / theirs - 1:+.2%}", flush=True)
    return is_same and abs(ours / theirs - 1) <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder of llama-tokenize and llama-perplexity")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, help="for the perplexity. Without it, Python's language reference")
    parser.add_argument("--windows", type=int, default=4)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    reference = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:50_000]
    text = arguments.text.read_text("utf-8").strip() if arguments.text else reference
    results = [compare(arguments.programs.resolve(), file, text, arguments.windows) for file in arguments.files]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
