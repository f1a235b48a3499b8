// The form that says how a model is launched. An empty field leaves the choice to the server.

import { byId, draw, make } from "./dom.js";

export const form = byId("settings");
const NUMBERS = ["context", "batch", "images"];
const CHOICES = ["quantize", "dtype", "chat_template"];
const boxes = () => [...form.querySelectorAll("[name=gpus]")];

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
  for (const name of [...NUMBERS, ...CHOICES]) {
    const { value } = form.elements[name];
    if (value) settings[name] = NUMBERS.includes(name) ? Number(value) : value === "none" ? null : value;
  }
  if (form.elements.offload.checked) settings.offload = true;
  return settings;
}

export function writeSettings(settings) {
  for (const box of boxes()) box.checked = settings.gpus === "all" || Boolean(settings.gpus?.includes(Number(box.value)));
  for (const name of [...NUMBERS, ...CHOICES]) form.elements[name].value = settings[name] ?? "";
  if (settings.quantize === null) form.elements.quantize.value = "none";
  form.elements.offload.checked = Boolean(settings.offload);
}
