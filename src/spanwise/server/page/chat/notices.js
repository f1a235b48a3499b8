// What the user must see now, just above the box that they write in.

import { byId, make } from "../dom.js";

const notices = byId("notices");

/** A notice replaces the last of its `topic`. An `action` is a button's label and its function. */
export function notify(text, { tone = "error", topic = text, action } = {}) {
  const closing = (then) => () => {
    notice.remove();
    then?.();
    byId("message").focus();
  };
  const notice = make(
    `div.notice.${tone}`,
    { topic },
    make("span", {}, text),
    action && make("button.quiet", { onclick: closing(action[1]) }, action[0]),
    make("button.quiet", { onclick: closing(), ariaLabel: "Dismiss" }, "✕"),
  );
  [...notices.children].find((each) => each.topic === topic)?.remove();
  notices.prepend(notice);
}

export const clearErrors = () => notices.querySelectorAll(".error").forEach((notice) => notice.remove());
