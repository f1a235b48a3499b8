// A conversation's system prompt, temperature and length. An empty field leaves the choice to the model.

import { byId } from "../dom.js";
import { chat, onChange, save } from "./state.js";

const form = byId("chat-settings");
const toggle = byId("show-settings");
const fields = [...form.querySelectorAll("[name]")];
let written = null; // the settings that the form shows

function show(isShown) {
  form.hidden = !isShown;
  toggle.ariaExpanded = String(isShown);
}

/** If they aren't, the browser points at the field. */
export function settingsAreValid() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

onChange(() => {
  toggle.classList.toggle("changed", Object.values(chat.settings).some((value) => value || value === 0));
  if (written === chat.settings) return;
  written = chat.settings;
  for (const field of fields) field.value = written[field.name] ?? "";
});

form.oninput = ({ target: { name, type, value } }) => {
  chat.settings[name] = type !== "number" ? value : value ? Number(value) : null;
  save();
};
form.onsubmit = (event) => event.preventDefault();
toggle.onclick = () => show(form.hidden);
