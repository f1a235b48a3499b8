// The Models view: pick a model, watch its plan change, launch it, stop it.

import { call, findingsOf } from "./api.js";
import { drawDefaults } from "./defaults.js";
import { byId, draw, make } from "./dom.js";
import { findingsInFormWords, findingsWithFixes } from "./fixes.js";
import { drawGpus } from "./gpu-order.js";
import { drawList, revealChosen } from "./model-list.js";
import { count, findings, pill } from "./parts.js";
import { canLaunch, memory, reasons, verdict } from "./plan.js";
import { forgetPlan, planIfStale, preview, route } from "./preview.js";
import { asTexts, form, mistakes, readSettings, readTexts, writeTexts } from "./settings.js";
import { refresh, store, subscribe, update } from "./store.js";
import { keepTyped, typedFor } from "./typed.js";

const CHOSEN = "spanwise-chosen";
const STEPS = {
  starting: "Starting a worker…",
  meeting: "Waiting for the other ranks…",
  planning: "Reading the model's files…",
  loading: "Loading the weights…",
  checking: "Trying the model out…",
};
const acting = new Set(); // the uids that are being launched or stopped
let formIsFor = null;
let complaint = null; // `{ findings, about }`: a refusal that the server keeps no record of, while `situation()` is `about`

const chosen = () => store.models?.find((model) => model.uid === store.chosen);
const isIdle = (model) => model.status === "stopped" || model.status === "failed";
const isEditable = (model) => store.canLaunch && isIdle(model);
const situation = () => JSON.stringify([store.chosen, chosen()?.status, store.reachable, readTexts()]);
const recorded = (model) => (model.status === "stopped" ? [] : model.findings);

const replica = ({ status, placement }, number) =>
  make("div.row", {}, make("b", {}, `Replica ${number}`), pill(status), make("span.muted", {}, placement));

function status(model) {
  const { progress } = model;
  const show = isEditable(model) ? findingsWithFixes : store.canLaunch ? findingsInFormWords : findings;
  return [
    progress && [make("p", {}, STEPS[progress.step]), make("progress", progress.loaded ? { value: progress.loaded } : {})],
    model.status === "ready" && [
      make("p", {}, `Running in ${model.placement}, with a context of ${count(model.context)} tokens.`),
      make("p.muted", {}, "Clients call it ", make("code", {}, model.uid), " at ", make("code", {}, new URL("v1", location).href)),
    ],
    model.placement && model.replicas?.map(replica),
    model.status === "failed" && make("p.bad", {}, model.placement ? "The model ran, and then failed." : "The last launch failed."),
    show([...(complaint?.findings ?? []), ...recorded(model)], preview.plan),
  ];
}

function drawPreview(model) {
  const { plan, settings } = preview;
  const shown = new Set(recorded(model).map((finding) => finding.message));
  const news = preview.findings.filter((finding) => !shown.has(finding.message));
  const wrong = mistakes();
  const onclick = () => {
    forgetPlan();
    update({});
  };
  draw(byId("plan"), { plan, settings, news, wrong, failed: preview.findings.length > 0 }, () => {
    if (wrong.length) return findings(wrong);
    if (plan) return [verdict(plan), memory(plan), findingsWithFixes(news, plan), reasons(plan)];
    if (!preview.findings.length) return make("p.muted", {}, "Planning…");
    return [findingsWithFixes(news), make("div", {}, make("button", { onclick }, "Plan again"))];
  });
}

function drawModel(model) {
  const [editable, busy] = [isEditable(model), acting.has(model.uid) || !store.reachable];
  byId("model-name").textContent = model.name;
  form.hidden = byId("launch").hidden = !editable;
  byId("launch").disabled = busy || preview.asking || !preview.plan || !canLaunch(preview.plan);
  byId("stop-model").hidden = !store.canLaunch || model.status === "stopped";
  Object.assign(byId("stop-model"), { disabled: busy, textContent: model.status === "failed" ? "Dismiss" : "Stop" });
  byId("to-chat").hidden = model.status !== "ready" || !model.abilities.includes("chat");
  byId("use-defaults").hidden = !Object.keys(readTexts()).length;
  draw(byId("model-status"), [model, complaint, model.status === "failed" && [preview, readTexts()]], () => status(model));
  byId("plan").ariaBusy = String(editable && preview.asking);
  if (editable) drawPreview(model);
  else draw(byId("plan"), model.plan ?? null, (plan) => plan && [memory(plan), reasons(plan)]);
}

function openForm(model) {
  formIsFor = model.uid;
  sessionStorage.setItem(CHOSEN, model.uid);
  writeTexts(typedFor(model.uid) ?? asTexts(model.settings ?? {}));
  forgetPlan();
  revealChosen();
}

function edited() {
  keepTyped(formIsFor, readTexts());
  update({});
}

async function act(action, body) {
  const { uid } = chosen();
  acting.add(uid);
  byId("model-name").focus({ preventScroll: true }); // the button is about to be disabled, and then hidden
  update({});
  const refused = await call(route(uid, action), body).then(() => [], findingsOf);
  await refresh("models");
  acting.delete(uid);
  if (store.chosen === uid) {
    const known = new Set(recorded(chosen()).map((finding) => finding.message));
    complaint = { findings: refused.filter((finding) => !known.has(finding.message)), about: situation() };
    byId("model-status").scrollIntoView({ block: "nearest" });
  }
  update({});
}

store.chosen = sessionStorage.getItem(CHOSEN);
subscribe(({ models, machine, defaults }) => {
  if (!models) return;
  store.chosen = (chosen() ?? models.find((model) => !isIdle(model)) ?? models[0])?.uid;
  drawList(store);
  const model = chosen();
  byId("model").hidden = !model;
  if (!model) return;
  if (formIsFor !== model.uid) openForm(model);
  if (machine) drawGpus(machine.gpus);
  if (complaint?.about !== situation()) complaint = null;
  if (!machine || !isEditable(model) || mistakes().length) forgetPlan();
  else if (!byId("view-models").hidden) planIfStale(model, readSettings(), store);
  drawDefaults(model, model.defaults ?? defaults, preview.plan, preview.settings);
  drawModel(model);
});

form.oninput = edited;
form.onsubmit = (event) => {
  event.preventDefault();
  act("launch", readSettings());
};
byId("use-defaults").onclick = () => {
  writeTexts({});
  byId("plan").focus({ preventScroll: true });
  edited();
};
byId("stop-model").onclick = ({ detail: clicks }) => {
  if (clicks < 2) act("stop", {}); // Stop takes the place of Launch, which may have been double-clicked
};
