"""The prompt for the API key."""

from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, button, look

pytestmark = IN_CHROMIUM


def test_only_a_key_that_was_just_typed_is_called_wrong(locked_page, offline_server):
    page = locked_page
    field, wrong = page.get_by_label("API key"), page.get_by_text("That key is wrong.")
    page.goto(offline_server.url)
    field.fill("a guess")
    expect(wrong).to_be_hidden()
    button(page, "Open").click()
    expect(wrong).to_be_visible()
    look(page, "key")

    page.reload()  # with a key from before, as when the server has a new one
    expect(field).to_be_visible()
    expect(wrong).to_be_hidden()
    field.fill(offline_server.key)
    field.press("Enter")
    expect(page.locator("button.model").first).to_be_visible()
    expect(field).to_be_hidden()
