"""Reads a PDF from standard input, and prints its pages' texts as JSON. A file that crashes PDFium ends only this."""

import json
import sys

import pypdfium2

_MAX_MEMORY = 2 * 2**30


def main() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        pages = [page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(sys.stdin.buffer.read())]
    except pypdfium2.PdfiumError as error:
        sys.exit(str(error))
    json.dump(pages, sys.stdout)


if __name__ == "__main__":
    main()
