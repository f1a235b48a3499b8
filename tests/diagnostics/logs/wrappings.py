"""What happens to a log between the program and the bug report."""

import html
import json
import re
import textwrap

FRAME = re.compile(r'  File "(.*)", line (\d+), in (.*)\n(?:    (.*)\n)?')
UNRAISED = 'raise RuntimeError("CUDA out of memory")'  # source near the failing line, which never ran


def prefixed(prefix):
    return lambda log: textwrap.indent(log, prefix)


def jupyter(log):
    def frame(match):
        path, line, function, code = match.groups("")
        return f"File {path}:{line}, in {function}(self, x)\n     11     {UNRAISED}\n--> {line}     {code}\n\n"

    return FRAME.sub(frame, log).replace("Traceback (most", "-" * 75 + "\nRuntimeError      Traceback (most")


def rich_box(log):
    def frame(match):
        path, line, function, code = match.groups("")
        rows = [f"{path}:{line} in {function}", "", f"   11 │   {UNRAISED}", f"❱ {line} │   {code}", ""]
        return "".join(f"│ {row:130} │\n" for row in rows)

    boxed = FRAME.sub(frame, log).replace(
        "Traceback (most recent call last):", "╭── Traceback (most recent call last) ──╮"
    )
    return re.sub(r"(?m)(?<=│\n)\w.*", lambda error: "╰────╯\n" + textwrap.fill(error[0], 100), boxed)


def chained(log):
    if "Error" not in log:
        return log
    return (
        f"{log}\n\nThe above exception was the direct cause of the following exception:\n\n"
        'Traceback (most recent call last):\n  File "serve.py", line 3, in main\nRuntimeError: the worker failed'
    )


def buried(log):
    noise = "GET /health 200\n" * 8000
    return f"{noise}{log}\n{noise}"


WRAPPINGS = {
    "plain": str,
    "chained": chained,
    "jupyter": jupyter,
    "rich": rich_box,
    "flattened": lambda log: log.replace("\n", " "),
    "json": lambda log: json.dumps({"log": log}),
    "html": html.escape,
    "vllm": prefixed("(VllmWorkerProcess pid=71) ERROR 07-08 12:32:42 worker.py:226] "),
    "fastchat": prefixed("2024-01-01 10:00:00 | ERROR | stderr | "),
    "torchrun": prefixed("[rank0]: "),
    "compose": prefixed("llm-1  | 2024-01-01T10:00:00.123456Z "),
    "syslog": prefixed("Jan  1 10:00:00 box python[71]: "),
    "quoted": prefixed("> "),
    "odd-prefix": prefixed("<worker#3> stderr F "),
    "colour": lambda log: re.sub(r"\w+", "\x1b[1;31m\\g<0>\x1b[0m", log),
    "windows": lambda log: log.replace("\n", "\r\n").replace("/", "\\").encode(),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-unmarked": lambda log: log.encode("utf-16-le"),
    "buried": buried,
}
