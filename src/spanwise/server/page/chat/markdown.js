// A model's text as Markdown. The server renders it and escapes its HTML: this is the only markup that the page parses.

import { call } from "../api.js";
import { make } from "../dom.js";
import { store } from "../store.js";
import { copy } from "./clipboard.js";
import { patch } from "./patch.js";

const PAUSE_MS = 50;
const RETRY_MS = 1000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const plain = (text) => make("div", {}, make("p.plain", {}, text));

async function rendered(text) {
  const { html } = await call("api/markdown", { text: text.toWellFormed() });
  const content = make("div", { innerHTML: html });
  for (const pre of content.querySelectorAll("pre")) {
    const language = pre.firstChild.className.replace("language-", "");
    const block = make("div.code", {}, make("div.row.spread", {}, make("span", {}, language), make("button.quiet", {}, "Copy code")));
    pre.replaceWith(block);
    block.append(pre);
  }
  return content;
}

/** An element, and the function that sets its text. While the server can't render that, it is shown as it is. */
export function markdown() {
  const element = make("div.markdown");
  let [text, shown, content, isBusy, retryAt] = ["", "", null, false, Infinity];

  function apply() {
    if (!patch(element, content)) document.addEventListener("selectionchange", apply, { once: true });
  }

  async function catchUp() {
    isBusy = true;
    while (shown !== text) {
      const [asked, began] = [text, performance.now()];
      retryAt = Infinity;
      content = await rendered(asked).catch((error) => {
        if (error.findings?.[0].cause !== "usage") retryAt = performance.now() + RETRY_MS;
        return plain(asked);
      });
      shown = asked;
      apply();
      await pause(PAUSE_MS + 2 * (performance.now() - began)); // the server has answers to write too
    }
    isBusy = false;
  }

  element.onclick = ({ target }) => {
    if (target.matches(".code button")) copy(target.closest(".code").lastChild.textContent.replace(/\n$/, ""), target);
  };
  const show = (newText) => {
    text = newText;
    if (store.reachable && performance.now() > retryAt) shown = "";
    if (!isBusy) catchUp();
  };
  return [element, show];
}
