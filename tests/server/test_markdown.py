from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.server.markdown import MarkdownRequest, markdown

TAGS = {"p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "blockquote", "ul", "ol", "li"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", "h1", "h2", "h3", "h4", "h5", "h6"}
PIECES = [
    *("<script>", "<img src=x onerror=y>", "<!--", "&#106;avascript:x", "JavaScript:x", "data:text/html,x", "//host"),
    *("http://host/", "[a](", "![a](", "![", "](", "[a]: ", "```", "|a|\n|-:|\n", "\n\n", "> ", "1. ", "# "),
    *("$", "$$", "\\[", "\\]", "\\(", "\\)"),
    *"<>()[]\"'`*_\\ \n\t",
]


def html(text):
    return markdown(MarkdownRequest(text=text))["html"]


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS
        assert attributes.keys() <= {"href", "target", "rel", "title", "class", "start"}
        assert not attributes.get("href") or attributes["href"].lower().startswith("http://")


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_becomes_anything_that_runs_or_fetches(text):
    Checker().feed(html(text))


@pytest.mark.parametrize(
    "text", ["[a](javascript:x)", "[a](/api/models)", "<data:text/html,x>", "![a](data:image/png,x)", "[1]: main.py"]
)
def test_what_isnt_a_link_to_the_web_is_left_as_text(text):
    assert html(text) == f"<p>{text.replace('<', '&lt;').replace('>', '&gt;')}</p>\n"


def test_a_picture_is_a_link():
    link = '<a href="http://a/?b=%22" target="_blank" rel="noopener noreferrer">Picture: &lt;c&gt;</a>'
    assert html('![<c>](http://a/?b=")') == f"<p>{link}</p>\n"


def test_a_bare_address_is_a_link():
    assert 'href="https://example.org/a_b_c"' in html("See https://example.org/a_b_c.")


@pytest.mark.parametrize("formula", ["$a*b*c$", r"\( a_1 \)", r"\[ x^2 \\[2pt] y \]", r"$$\{x\} \\ y$$"])
def test_a_formula_is_shown_as_it_was_written(formula):
    assert html(f"So {formula}, *yes*") == f"<p>So <code>{formula}</code>, <em>yes</em></p>\n"


def test_a_formula_on_its_own_lines_is_no_list():
    block = '<pre><code class="language-tex">$$\na\n- b\n$$\n</code></pre>'
    assert html("So:\n$$\na\n- b\n$$\nyes") == f"<p>So:</p>\n{block}\n<p>yes</p>\n"


@pytest.mark.parametrize("text", ["$5 or **$10**", "**$5**-$10", "$HOME/$USER and **`$x$`**", "${a}$ and **b**"])
def test_prices_and_variables_are_no_formulas(text):
    assert "<strong>" in html(text)
    assert html(text).count("<code>") == text.count("`") / 2


def test_tables_and_quotes_cost_no_more_than_their_text():
    sparse = html(("|a" * 250 + "\n" + "|-" * 250 + "\n" + "z\n" * 250 + "\n") * 6)
    assert (sparse.count("<td>"), sparse.count("z")) == (0, 1500)
    assert html("|a|b|c|\n|-|-|-|\n" + "|1|2|3|\n" * 500 + "|4|\n" * 100).count("<td>") == 1800
    assert [html(">" * levels + "a\n" * 500).count("<blockquote>") for levels in (2, 30)] == [2, 0]


@pytest.mark.parametrize(
    "brackets", ["![" * 1000, "![" * 30 + "[a]" * 500 + "](http://a)" * 30], ids=["open", "nested"]
)
def test_brackets_cost_no_more_than_their_text(brackets):
    assert html(f"[b](http://b) *c* {brackets}").count("[") == 1 + brackets.count("[")


def test_a_text_that_is_all_links_keeps_them():
    assert html("[![*a* b](http://a)](http://b) [0, 1) \n\n" * 500).count('href="http://b"') == 500
