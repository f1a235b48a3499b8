"""A stand-in for /v1/chat/completions that writes what a test tells it to, when it is told to."""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.events = queue.SimpleQueue()  # None hangs up
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def write(self, text, field="content"):
        self.events.put({"choices": [{"delta": {field: text}}]})

    def finish(self, text="", reason="stop", tokens=7):
        self.events.put({"choices": [{"delta": {"content": text}, "finish_reason": reason}]})
        self.events.put({"choices": [], "usage": {"completion_tokens": tokens}})
        self.hang_up()

    def hang_up(self):
        self.events.put(None)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in iter(self.server.events.get, None):
            with suppress(ConnectionError):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass
