// The list of models. A model's button lasts as long as the model does, so that it keeps the focus.

import { byId, draw, make } from "./dom.js";
import { pill, size } from "./parts.js";
import { update } from "./store.js";

const TASKS = { embed: "embeddings", rerank: "reranker" };
const list = byId("model-list");
const buttons = new Map(); // by uid

function choose(uid) {
  update({ chosen: uid });
  const { top } = byId("model").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("view-models").scrollIntoView();
}

function mark({ status, damage, findings }) {
  if (status !== "stopped") return [status];
  if (damage) return ["error", "damaged", damage];
  return findings.length > 0 && ["warning", "can't launch", findings[0].message];
}

function drawButton(button, model) {
  const { name, model_type, task, vision, size: bytes } = model;
  const facts = [model_type, TASKS[task], vision && "vision", bytes && size(bytes)].filter(Boolean).join(" · ");
  const marked = mark(model);
  draw(button, [name, facts, marked], () => [
    make("span.row.spread", {}, make("b", {}, name), marked && pill(...marked)),
    make("span.muted", {}, facts),
  ]);
}

export function drawList({ models, chosen, canLaunch }) {
  for (const [uid, button] of buttons) {
    if (models.some((model) => model.uid === uid)) continue;
    button.remove();
    buttons.delete(uid);
  }
  models.forEach((model, at) => {
    if (!buttons.has(model.uid)) buttons.set(model.uid, make("button.model", { onclick: () => choose(model.uid) }));
    const button = buttons.get(model.uid);
    button.ariaPressed = String(model.uid === chosen);
    drawButton(button, model);
    if (list.children[at] !== button) list.insertBefore(button, list.children[at] ?? null);
  });
  byId("no-models").hidden = models.length > 0;
  byId("one-model").hidden = canLaunch;
}

/** Scrolls the list, and not the page, to the chosen model. */
export function revealChosen() {
  const button = list.querySelector("[aria-pressed=true]");
  if (!button) return;
  const [inner, outer] = [button, list].map((element) => element.getBoundingClientRect());
  if (inner.bottom <= outer.top || inner.top >= outer.bottom) list.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
}

new ResizeObserver(revealChosen).observe(list); // as when its view is opened
