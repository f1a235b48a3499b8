"""POST /api/markdown: a model's words as HTML that can neither run nor fetch anything. The page shows it as it is."""

import re
from collections.abc import Sequence
from html import escape

from fastapi import APIRouter
from linkify_it import LinkifyIt
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pydantic import BaseModel, Field

from spanwise.server.errors import AsciiJson
from spanwise.server.formulas import formulas

MAX_CHARACTERS = 100_000
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)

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


_MARKDOWN = _Markdown("js-default", {"breaks": True, "linkify": True, "maxNesting": 40}, renderer_cls=_Renderer)
_MARKDOWN.use(formulas)
_MARKDOWN.disable("reference")  # its definition would be hidden, and each use would repeat it, however long
_MARKDOWN.linkify = LinkifyIt(options={"fuzzy_link": False, "fuzzy_email": False})  # or main.py would be a site


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.post("/markdown")
def markdown(body: MarkdownRequest) -> dict[str, str]:
    return {"html": _MARKDOWN.render(body.text)}
