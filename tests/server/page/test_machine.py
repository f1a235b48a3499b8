"""The Machine view: the models' colours, and the doctor's state."""

import pytest
from playwright.sync_api import expect

from support.browser import IN_CHROMIUM, button, look, visit

pytestmark = IN_CHROMIUM
COLOURS = "parts => parts.map(part => [part.title.split(':')[0], getComputedStyle(part).backgroundColor])"


@pytest.fixture
def machine(page, offline_server):
    """What the page is told of the machine, for a test to change."""
    machine = offline_server.call("/api/machine").json()
    page.route("**/api/machine", lambda route: route.fulfill(json=machine))
    visit(page, "Machine")
    return machine


def test_each_model_has_one_colour_of_its_own(page, machine):
    def colours(*claimants):
        for gpu, uids in zip(machine["gpus"], claimants, strict=True):
            gpu |= {"claims": dict.fromkeys(uids, 2**27), "available": (6 - len(uids)) * 2**27}
        expect(page.locator(".bar .claim")).to_have_count(sum(map(len, claimants)))
        return {tuple(pair) for pair in page.locator(".bar .claim").evaluate_all(COLOURS)}

    before = colours("abcd", "k", "da", "u")  # a, k and u would pick the same one
    assert len(before) == len({colour for _, colour in before}) == 6
    look(page, "colours")
    assert colours("bcd", "k", "d", "u") == {pair for pair in before if pair[0] != "a"}


def test_a_doctor_that_another_tab_started_is_followed_to_its_report(page, machine):
    def refuse(route):
        machine["doctor_running"] = True
        busy = {"cause": "overloaded", "severity": "error", "message": "the doctor is at work already."}
        route.fulfill(status=503, json={"error": {"findings": [busy]}})

    page.route("**/api/doctor", lambda route: route.fulfill(status=504, body="<h1>Too slow</h1>"))
    button(page, "Run the doctor").click()
    expect(page.locator("#doctor-status")).to_contain_text("HTTP 504")
    page.route("**/api/doctor", refuse)
    with page.expect_response("**/api/doctor"):
        button(page, "Run the doctor").click()
    found = {"cause": "peer-copy", "severity": "warning", "message": "a link is bad.", "fix": "see `nvidia-smi topo`"}
    machine |= {"doctor_running": False, "doctor": {"links": [], "findings": [found]}}
    expect(page.locator("#doctor-findings p code")).to_have_text("nvidia-smi topo")
    expect(button(page, "Run the doctor")).to_be_enabled()
    expect(page.locator("#doctor-status")).to_be_empty()

    machine["doctor_running"] = True
    page.reload()
    expect(button(page, "Testing…")).to_be_disabled()
    expect(page.locator("#doctor-findings")).to_contain_text("a link is bad")
    look(page, "doctor")
