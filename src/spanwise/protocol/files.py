"""The text of a file that a request carries."""

import json
import subprocess
import sys
import time
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from spanwise.findings import SpanwiseError
from spanwise.protocol.data_urls import from_data_url

MAX_SECONDS = 60.0  # for all the PDFs of a request
_PDF_READER = Path(__file__).parents[1] / "child" / "pdf_text.py"
_PDF_HEADER = b"%PDF-"


class UnreadableFile(Exception):
    """Its message says why, as the end of a sentence."""


def file_bytes(data: str | None) -> bytes:
    """From a data URL, or from bare base64."""
    is_url = data is not None and data[:5].lower() == "data:"
    if data is None or (":" in data and not is_url):
        raise UnreadableFile("nothing is stored or fetched here, so the request must have its data")
    try:
        return from_data_url(data if is_url else f"data:;base64,{data}")
    except SpanwiseError:
        raise UnreadableFile("its data is not valid base64") from None


def is_pdf(contents: bytes) -> bool:
    return contents.lstrip().startswith(_PDF_HEADER)


def plain_text(contents: bytes) -> str:
    try:
        text = contents.decode("utf-16" if contents.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnreadableFile("it is neither a PDF nor text in UTF-8")
    return text


def pdf_pages(contents: bytes, deadline: float) -> list[str]:
    """The text of each page. `deadline` is a time of `time.monotonic`."""
    command, seconds = [sys.executable, str(_PDF_READER)], deadline - time.monotonic()
    try:
        done = subprocess.run(command, input=contents, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise UnreadableFile(f"the request's PDFs take over {MAX_SECONDS:g} seconds to read") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
        raise UnreadableFile(reason[:200] or "PDFium crashed on it")
    pages = [page.replace("\r\n", "\n").strip() for page in json.loads(done.stdout)]
    if not any(pages):
        raise UnreadableFile("it has no text, as with a scan, so its pages must be sent as pictures")
    return pages
