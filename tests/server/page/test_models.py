"""The Models view: remedies, defaults, what was typed, a long list, and states that must not stick."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

import tiny
from support.browser import DESKTOP, IN_CHROMIUM, MARKUP, PHONE, button, choose, look, reload
from support.servers import wait_for

pytestmark = IN_CHROMIUM


@pytest.fixture
def add_model(offline_server):
    added = []

    def add_model(name, **settings):
        """In one step, since the page is watching the folder."""
        hidden = shutil.copytree(offline_server.models / "tiny-llama", offline_server.models / ".copying")
        config = hidden / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        added.append(hidden.rename(offline_server.models / name))
        return added[-1]

    yield add_model
    for entry in offline_server.call("/api/models").json()["models"]:
        if offline_server.models / entry["name"] in added:
            offline_server.call(f"/api/models/{entry['uid']}/stop", {})
    for folder in added:
        shutil.rmtree(folder)


def field(page, name):
    return page.locator(f"#settings [name={name}]")


def listed(page, name):
    return page.locator("button.model", has_text=name)


def finding(cause, message, fix="", severity="warning"):
    return {"cause": cause, "message": message, "fix": fix, "severity": severity}


def test_a_refused_launch_has_remedies_that_make_it_fit(page, offline_server, add_model):
    add_model("long", max_position_embeddings=2**20)
    too_much = {"gpus": [2], "context": 14_000, "batch": 64}
    assert offline_server.call("/api/models/long/launch", too_much).status_code == 422
    expect(listed(page, "long")).to_contain_text("failed")
    choose(page, "long")
    expect(page.locator(".verdict")).to_contain_text("Doesn't fit")
    expect(page.locator("#model")).not_to_contain_text(re.compile("--(gpus|context|dtype|quantize)"))
    look(page, "remedies")
    more_gpus = page.get_by_role("button", name=re.compile(r"^GPUs: [\d,]+$"))
    order = more_gpus.inner_text().removeprefix("GPUs: ").split(",")
    assert order != sorted(order)
    more_gpus.press("Enter")
    expect(page.locator("#plan")).to_be_focused()
    expect(field(page, "gpus")).to_have_value(",".join(order))
    expect(page.locator(".verdict")).to_contain_text("Fits")
    expect(page.locator(".memory b")).to_have_text([f"GPU {index}" for index in order])
    expect(button(page, "Launch")).to_be_enabled()
    expect(page.locator("#model-status")).not_to_contain_text("makes it fit")


def test_what_the_form_cant_set_is_text_and_other_fixes_are_buttons(page, offline_server, add_model):
    tiny.byte_tokenizer(chat_template=None).save_pretrained(folder := add_model("base"))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    choose(page, "base")
    expect(field(page, "chat_template").locator(":checked")).to_have_text("none (default)")
    button(page, "Chat template: vicuna").click()
    expect(field(page, "chat_template")).to_be_visible()
    expect(field(page, "chat_template")).to_have_value("vicuna")
    expect(page.locator("#plan .finding", has_text="chat-template")).to_have_count(0)

    remedies = [
        {"text": "--offload, which runs 1 GiB on the CPU", "options": {"offload": True}, "new_gpus": []},
        {"text": "no device map and --batch 1", "options": {"device_map": None, "batch": 1}, "new_gpus": []},
        {"text": "--gpus 0,4 and 1 more GPU like the T4", "options": {"gpus": [0, 4]}, "new_gpus": ["T4"]},
    ]
    findings = [
        finding("out-of-memory", "too large.", "any one of these makes it fit:\n  --offload", "error"),
        finding("dtype-unsupported", "it is emulated.", "leave out the dtype"),
        finding("fp16-overflow", "it may overflow.", "if so, --dtype bfloat16"),
        finding("context-overflow", "too long.", "--context 128"),
        finding("quantization", "too old.", "use the original weights with --quantize 4bit"),
    ]
    plan = offline_server.call("/api/models/base/plan", {}).json() | {"remedies": remedies, "findings": findings}
    page.route("**/plan", lambda route: route.fulfill(json=plan | {"fits": False}))
    field(page, "dtype").select_option("float16")
    buttons = ["Offload to the CPU: yes", "Precision: auto", "Precision: bfloat16", "Context: 128"]
    expect(page.locator("#plan button")).to_have_text(buttons)  # "auto" undoes the server's --dtype
    expect(page.get_by_text("Context: 128")).to_have_count(1)
    expect(page.locator(".remedies li")).to_have_text(
        [
            re.compile("which runs 1 GiB on the CPU"),
            "the server started without --device-map and “Full contexts at once: 1”",
            "1 more GPU like the T4 and “GPUs: 0,4”",
        ]
    )
    look(page, "fixes")
    with page.expect_request(lambda request: (request.post_data_json or {}).get("offload") is True):
        button(page, buttons[0]).click()
    with page.expect_request(lambda request: (request.post_data_json or {}).get("speculate") == "none"):
        field(page, "speculate").select_option("none")


def test_defaults_are_shown_and_what_is_typed_is_kept(page, add_model):
    add_model("first"), add_model("second")
    choose(page, "first")
    expect(field(page, "context")).to_have_attribute("placeholder", "256 (default)")
    expect(field(page, "gpus")).to_have_attribute("placeholder", re.compile(r"^\d \(default\)"))
    for index in (2, 0, 1):
        page.get_by_label(f"GPU {index}").check()
    field(page, "context").fill("99")
    field(page, "dtype").select_option("bfloat16")
    expect(page.locator(".verdict")).to_contain_text("bfloat16 · 99 tokens")
    expect(field(page, "dtype").locator("option").first).to_have_text("float32 (default)")  # the server's flag

    choose(page, "second")
    expect(field(page, "context")).to_have_value("")
    field(page, "gpus").fill("3,7")
    expect(page.locator("#plan")).to_contain_text("no GPU 7")
    expect(page.get_by_label("GPU 3")).to_be_checked()
    expect(button(page, "Launch")).to_be_disabled()
    reload(page)
    expect(field(page, "gpus")).to_have_value("3,7")
    choose(page, "first")
    expect(page.locator(".memory b")).to_have_text(["GPU 2", "GPU 0", "GPU 1"])
    kept = {"first": {"gpus": "2,0,1", "context": "99", "dtype": "bfloat16"}, "second": {"gpus": "3,7"}}
    assert json.loads(page.evaluate("localStorage['spanwise-settings']")) == {"version": 1, "models": kept}

    later = json.dumps({"version": 2})
    page.evaluate("later => localStorage['spanwise-settings'] = later", later)
    button(page, "Use the defaults").click()
    expect(field(page, "gpus")).to_have_value("")
    assert page.evaluate("localStorage['spanwise-settings']") == later


def test_a_long_list_marks_damage_and_keeps_the_card_and_the_focus_in_view(page, add_model):
    folders = [add_model(f"z{number:02}") for number in range(15)]
    os.truncate(weights := folders[12] / "model.safetensors", weights.stat().st_size - 9)
    (folders[13] / "adapter_config.json").write_text("{}")
    expect(listed(page, "z12").locator(".pill")).to_have_text("damaged")
    expect(listed(page, "z13").locator(".pill")).to_have_text("can't launch")
    expect(listed(page, "z14").locator(".pill")).to_have_count(0)
    for size, name in ((PHONE, "z14"), (DESKTOP, "z12")):
        page.set_viewport_size(size)
        listed(page, name).press("Enter")
        expect(page.get_by_role("heading", name=name)).to_be_in_viewport(ratio=1)
        expect(field(page, "context")).to_be_in_viewport()
        expect(listed(page, name)).to_be_in_viewport()
    expect(page.locator("#plan")).to_contain_text("truncated")
    look(page, "long-list")
    shutil.copy(folders[0] / "model.safetensors", folders[12])
    add_model("a-new-one")
    expect(listed(page, "a-new-one")).to_be_attached()
    expect(listed(page, "z12").locator(".pill")).to_have_count(0)
    expect(listed(page, "z12")).to_be_focused()


def test_launch_comes_back_after_a_break_in_the_network(page, add_model):
    add_model("patient")
    choose(page, "patient")
    page.route("**/api/**", lambda route: route.abort())
    field(page, "context").fill("64")
    expect(page.locator("#plan")).to_contain_text("didn't answer")
    expect(page.locator("#unreachable")).to_be_visible()
    reachable = "async () => (await import('./page/store.js')).store.reachable"
    page.route("**/api/**", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Oops</h1>"))
    expect(page.locator("#plan")).to_contain_text("HTTP 502")
    expect(page.locator("#unreachable")).to_contain_text("HTTP 502")
    wait_for(lambda: page.evaluate(reachable) is False)  # the banner may be about the machine, and not yet the models
    page.unroute_all(behavior="ignoreErrors")
    expect(button(page, "Launch")).to_be_enabled()
    expect(page.locator("#unreachable")).to_be_hidden()
    assert page.evaluate(reachable) is True


def test_a_failed_launch_shows_its_finding_and_words_stay_words(page, add_model):
    weights = add_model(MARKUP) / "model.safetensors"
    choose(page, MARKUP)
    expect(button(page, "Launch")).to_be_enabled()

    def damage_first(route):  # after the page has seen a sound plan
        weights.write_bytes(bytes(weights.stat().st_size))
        route.continue_()

    page.route("**/launch", damage_first)
    button(page, "Launch").click()
    expect(page.locator("#model-status")).to_contain_text(re.compile("launch failed.*checkpoint-damaged"))
    look(page, "failed")
    assert page.locator("#view-models img").count() == 0
    button(page, "Dismiss").click()
    expect(page.locator("#model-status")).to_be_empty()
    expect(listed(page, MARKUP).locator(".pill")).to_have_text("damaged")
