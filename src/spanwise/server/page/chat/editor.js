// Editing a question in its place. What is sent is a new version of it.

import { make } from "../dom.js";
import { answerTo, meansSend } from "./composer.js";
import { add, picturesOf, textOf } from "./conversation.js";
import { chat } from "./state.js";

const keyOf = (message) => `spanwise-edit/${chat.id}/${message.id}`;

/** What has been typed is kept for this tab, until it is sent or cancelled. */
export const isBeingEdited = (message) => keyOf(message) in sessionStorage;

/** Returns the field that it has put into `turn`. */
export function editor(message, turn, onCancel) {
  const key = keyOf(message);
  const field = make("textarea", { value: sessionStorage.getItem(key) ?? textOf(message), ariaLabel: "Edited text" });
  const kept = picturesOf(message).map((picture) => [picture, make("input", { type: "checkbox", checked: true })]);
  const cancel = () => {
    sessionStorage.removeItem(key);
    form.remove();
    onCancel();
  };
  const form = make(
    "form.editor.stack.tight",
    {},
    make("div.row", {}, kept.map(([{ url, name }, box]) => make("label.attachment", {}, box, make("img", { src: url, alt: name })))),
    field,
    make("div.row", {}, make("button", { type: "button", onclick: cancel }, "Cancel"), make("button.primary", {}, "Ask again")),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    const parts = [...kept.filter(([, box]) => box.checked).map(([picture]) => picture), field.value.trimEnd()];
    if (!parts.some(Boolean)) return;
    answerTo(() => {
      sessionStorage.removeItem(key);
      return add(chat, { role: "user", parts }, message.parent);
    });
  };
  field.oninput = () => sessionStorage.setItem(key, field.value);
  field.onkeydown = (event) => {
    if (event.key === "Escape") cancel();
    if (!meansSend(event)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  turn.append(form);
  return field;
}
