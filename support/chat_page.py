"""The page's Chat view, as a user drives it."""

import base64
import io

from PIL import Image
from playwright.sync_api import expect

from support.browser import button, reload, visit


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.box, self.model = page.get_by_label("Message"), page.locator("#chat-model")
        self.questions, self.answers = page.locator(".turn.user .bubble"), page.locator(".turn.assistant")
        self.words = page.locator(".turn.assistant > .markdown")
        self.notices, self.status = page.locator("#notices"), page.locator("#chat-status")
        self.titles = page.locator("#chats button:first-child")
        visit(page, "Chat")
        expect(self.box).to_be_visible()

    def send(self, text):
        expect(button(self.page, "Send")).to_be_enabled()
        count = self.answers.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.answers).to_have_count(count + 1)

    def wait(self):
        expect(self.answers.last).to_have_attribute("aria-busy", "false")

    def ask(self, text):
        self.send(text)
        self.wait()

    def set(self, label, value):
        button(self.page, "Settings").click()
        self.page.get_by_label(label).fill(value)
        button(self.page, "Settings").click()

    def attach(self, **files):
        self.page.locator("#picture").set_input_files([_payload(f"{name}.png", data) for name, data in files.items()])

    def bring(self, name, data):
        self.page.locator("#chat-file").set_input_files(_payload(name, data))

    def drop(self, name, data):
        script = """([name, data]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], name));
          return transfer;
        }"""
        transfer = self.page.evaluate_handle(script, [name, base64.b64encode(data).decode()])
        self.page.dispatch_event("#transcript", "drop", {"dataTransfer": transfer})

    def stored(self):
        """The conversations as JSON, once the writes that have begun are done."""
        return self.page.evaluate("""async () => {
          const { listChats, readChat } = await import("./page/chat/storage.js");
          return JSON.stringify(await Promise.all((await listChats()).map(({ id }) => readChat(id))));
        }""")

    def reload(self):
        self.stored()
        reload(self.page)


def _payload(name, data):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": data}


def picture(colour, size=(40, 30), kind="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def sent_pictures(request):
    parts = [part for message in request["messages"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]


def sent_texts(request):
    contents = [message["content"] for message in request["messages"]]
    return [each if isinstance(each, str) else each[-1]["text"] for each in contents]
