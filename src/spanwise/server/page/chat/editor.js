// Editing a question in its place. What is sent is a new version of it.

import { make } from "../dom.js";
import { answerTo, meansSend } from "./composer.js";
import { add, picturesOf, textOf } from "./conversation.js";
import { chat } from "./state.js";

export function editor(message, turn, onCancel) {
  const field = make("textarea", { value: textOf(message), ariaLabel: "Edited text" });
  const kept = picturesOf(message).map((picture) => [picture, make("input", { type: "checkbox", checked: true })]);
  const cancel = () => {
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
    if (parts.some(Boolean)) answerTo(() => add(chat, { role: "user", parts }, message.parent));
  };
  field.onkeydown = (event) => {
    if (event.key === "Escape") cancel();
    if (!meansSend(event)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  turn.append(form);
  field.focus();
}
