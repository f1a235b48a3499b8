// Calls to the server, with the key once the user has given it.

import { byId } from "./dom.js";

const KEY = "spanwise-key";
let asking = null;

export class Refusal extends Error {
  constructor(findings) {
    super(findings[0].message);
    this.findings = findings;
  }
}

export const findingsOf = (error) =>
  error.findings ?? [{ cause: "unreachable", severity: "error", message: `The server didn't answer: ${error.message}` }];

/** A GET, or with a body a POST. */
export async function request(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
    if (response.ok) return response;
    if (response.status !== 401) throw new Refusal((await response.json()).error.findings);
    if (sessionStorage.getItem(KEY) === key) await (asking ??= askForKey(key !== null));
  }
}

export const call = async (...args) => (await request(...args)).json();

/** The events of a streamed completion. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.findings);
      yield event;
    }
  }
}

/** A header holds bytes, and a key may hold any character. */
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  const field = dialog.querySelector("input");
  byId("key-wrong").hidden = !wasWrong;
  field.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (field.value) sessionStorage.setItem(KEY, field.value.trim());
  asking = null;
}
