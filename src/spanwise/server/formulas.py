"""A plugin for markdown-it that shows TeX as it was written. Markdown would eat its asterisks and backslashes."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# None reaches beyond the next opening, so the search stays linear. The last is Pandoc's rule, which spares prices.
_DISPLAY = r"\$\$[^$`]+\$\$|\\\[(?:(?!(?<!\\)\\\[)[^`])+?\\\]"
_INLINE = re.compile(rf"{_DISPLAY}|\\\((?:(?!\\\()[^`])+?\\\)|\$(?![\s{{(])[^$`\n]+(?<!\s)\$(?!\w)")
_BLOCK = re.compile(rf"(?:{_DISPLAY})[ \t]*$", re.MULTILINE)


def formulas(markdown: MarkdownIt) -> None:
    markdown.inline.ruler.before("escape", "formula", _inline)
    markdown.block.ruler.before("fence", "formula", _block, {"alt": ["paragraph"]})


def _inline(state: StateInline, silent: bool) -> bool:
    if not (found := _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("code_inline", "code", 0).content = found[0]
    state.pos = found.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """On lines of its own, where a leading minus would begin a list."""
    if not (found := _BLOCK.match(state.src, state.bMarks[start] + state.tShift[start], state.eMarks[end - 1])):
        return False
    if not silent:
        state.line = start + found[0].count("\n") + 1
        token = state.push("fence", "code", 0)
        token.info, token.content = "tex", state.getLines(start, state.line, state.blkIndent, True)
    return True
