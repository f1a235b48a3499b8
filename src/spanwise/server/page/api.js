// Calls to the server, with the key once the user has given it.

import { byId } from "./dom.js";

const KEY = "spanwise-key";
const CHECK_PROXY = "see whether Spanwise is running, and whether the proxy in front of it can reach it";
const FIXES = {
  413: "send less, or raise the limit on a request's size in the proxy in front of Spanwise",
  500: "the server's log may say why",
  502: CHECK_PROXY,
  503: CHECK_PROXY,
  504: "try again, or raise the timeout of the proxy in front of Spanwise",
};
let asking = null;
let untried = null; // a key that was typed, and that the server has yet to take

export class Refusal extends Error {
  constructor(findings) {
    super(findings[0].message);
    this.findings = findings;
  }
}

export const findingsOf = (error) =>
  error.findings ?? [{ cause: "unreachable", severity: "error", message: `The server didn't answer: ${error.message}` }];

/** A GET, or with a body a POST. */
export const request = (path, body, signal) => send(path, body, () => signal);

export const call = async (...args) => parse(await request(...args));

/** A `call` that gives up on a dead connection. The wait for the user's key doesn't count. */
export const callWithin = async (ms, path, body) => parse(await send(path, body, () => AbortSignal.timeout(ms)));

async function send(path, body, newSignal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${asBytes(key)}` }) };
    const method = body ? "POST" : "GET";
    const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal: newSignal() });
    if (response.ok && !response.headers.get("Content-Type")?.startsWith("text/html")) {
      if (key === untried) untried = null;
      return response;
    }
    const findings = (await parse(response))?.error?.findings;
    if (!findings?.length) throw notOurs(response);
    if (response.status !== 401) throw new Refusal(findings);
    if (sessionStorage.getItem(KEY) === key) await (asking ??= askForKey(key !== null && key === untried));
  }
}

async function parse(response) {
  const text = await response.text();
  try {
    return JSON.parse(text);
  } catch {
    throw notOurs(response);
  }
}

function notOurs({ status, statusText }) {
  const message = `HTTP ${`${status} ${statusText}`.trim()} came in place of Spanwise's answer.`;
  const fix = FIXES[status] ?? "reload the page: a proxy in front of Spanwise may want you to log in";
  return new Refusal([{ cause: `http-${status}`, severity: "error", message, fix }]);
}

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
  field.value = dialog.returnValue = "";
  field.oninput = () => (byId("key-wrong").hidden = true);
  dialog.oncancel = (event) => event.preventDefault();
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  untried = dialog.returnValue ? field.value.trim() : null;
  if (untried) sessionStorage.setItem(KEY, untried);
  asking = null;
}
