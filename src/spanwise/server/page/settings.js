// The form that says how a model is launched. An empty field leaves the choice to the server.

import { byId, draw, make } from "./dom.js";

export const form = byId("settings");
const FIELDS = await (await fetch("page/form.json")).json();
const LITERALS = { none: null, true: true, false: false }; // the values that an <option> can hold only as text
const WORDS = { true: "yes", false: "no" };
const boxes = () => [...form.querySelectorAll("[name=gpus]")];

function control({ name, choices, input }) {
  if (!choices) return make("input", { name, placeholder: "default", ...input });
  const options = choices.map((choice) => String(choice ?? "none")).map((value) => make("option", { value }, WORDS[value] ?? value));
  return make("select", { name }, make("option", { value: "" }, "default"), options);
}

for (const field of FIELDS) {
  byId(field.advanced ? "more-settings" : "main-settings").append(make("label", { title: field.help }, field.label, control(field)));
}

export function offerGpus(gpus) {
  const fieldset = byId("gpu-choice");
  fieldset.hidden = !gpus.length;
  draw(fieldset.lastElementChild, gpus.map(({ index, name }) => ({ index, name })), (offered) => [
    offered.map(({ index, name }) =>
      make("label.chip", { title: name }, make("input", { type: "checkbox", name: "gpus", value: index }), `GPU ${index}`),
    ),
    make("span.muted", {}, "With none ticked, Spanwise chooses."),
  ]);
}

export function readSettings() {
  const settings = {};
  const gpus = boxes().filter((box) => box.checked);
  if (gpus.length) settings.gpus = gpus.map((box) => Number(box.value));
  for (const { name } of FIELDS) {
    const { value, type } = form.elements[name];
    if (value) settings[name] = type === "number" ? Number(value) : value in LITERALS ? LITERALS[value] : value;
  }
  return settings;
}

export function writeSettings(settings) {
  for (const box of boxes()) box.checked = settings.gpus === "all" || Boolean(settings.gpus?.includes(Number(box.value)));
  for (const { name } of FIELDS) form.elements[name].value = name in settings ? (settings[name] ?? "none") : "";
}
