"""POST /api/markdown: a model's words as HTML that can neither run nor fetch anything. The page shows it as it is."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from html import escape
from typing import Annotated

from fastapi import APIRouter
from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.parser_inline import ParserInline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pydantic import BaseModel, Field

from spanwise.server.bodies import body_from
from spanwise.server.errors import AsciiJson
from spanwise.server.formulas import formulas

MAX_CHARACTERS = 100_000
_SPARE_WORK = 1_000  # steps of one kind, beyond those that a text of its length could spell out
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_THREAD = ThreadPoolExecutor(1, "markdown")  # so that long texts can't take up the threads that completions need

router = APIRouter(prefix="/api", default_response_class=AsciiJson)


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        tokens[idx].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        return self.renderToken(tokens, idx, options, env)

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """A picture is a link to it, since fetching one would tell its host whatever the model put in the address."""
        address = str(tokens[idx].attrs["src"])
        link = self.link_open([Token("link_open", "a", 1, {"href": address})], 0, options, env)
        return f"{link}Picture: {escape(tokens[idx].content or address)}</a>"

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The page's policy allows no inline style, so the alignment is a class."""
        if style := tokens[idx].attrs.pop("style", None):
            tokens[idx].attrs["class"] = str(style).removeprefix("text-align:")
        return self.renderToken(tokens, idx, options, env)

    th_open = td_open


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_WEB_ADDRESS.match(url))


class _TooCostly(Exception):
    """The text takes the parser far more steps than it has characters."""


class _Inline(ParserInline):
    def skipToken(self, state: StateInline) -> None:
        """A step in the search for the end of a link's text, which each opening bracket starts again."""
        state.env["skipped"] += 1
        _check_work(state.env["skipped"], state.env)
        super().skipToken(state)


def _limit_work(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A rule that a table or a quote asks at each line, whether it ends there.

    Short rows are filled up with empty cells of three tokens, and each level of a quote reads its unmarked lines again.
    """
    if silent:
        state.env["lines"] += 1
        _check_work(max(state.env["lines"], len(state.tokens) // 3), state.env)
    return False


def _check_work(steps: int, env: EnvType) -> None:
    if steps > _SPARE_WORK + env["characters"] * 2 // 3:
        raise _TooCostly


def _parser() -> MarkdownIt:
    parser = _Markdown("js-default", {"breaks": True, "linkify": True, "maxNesting": 40}, renderer_cls=_Renderer)
    parser.inline = _Inline()
    parser.use(formulas)
    parser.block.ruler.after("table", "limit", _limit_work, {"alt": ["blockquote"]})
    parser.disable("reference")  # its definition would be hidden, and each use would repeat it, however long
    parser.linkify = LinkifyIt(options={"fuzzy_link": False, "fuzzy_email": False})  # or main.py would be a site
    return parser


_MARKDOWN, _PLAINER = _parser(), _parser().disable(["table", "blockquote", "link", "image"])


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.post("/markdown")
async def render(body: Annotated[MarkdownRequest, body_from(MarkdownRequest.model_validate)]) -> dict[str, str]:
    return await asyncio.wrap_future(_THREAD.submit(markdown, body))


def markdown(body: MarkdownRequest) -> dict[str, str]:
    try:
        return {"html": _MARKDOWN.render(body.text, Counter(characters=len(body.text)))}
    except _TooCostly:
        return {"html": _PLAINER.render(body.text)}
