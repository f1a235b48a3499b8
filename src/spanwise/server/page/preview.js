// The plan of the chosen model for the form as it stands, kept up to date.

import { callWithin, findingsOf } from "./api.js";
import { PLANNER_MS, update } from "./store.js";

const TYPING_MS = 250;
const RETRY_MS = 1000;
const PASSING = ["unreachable", "http-502", "http-503"];
const NOTABLE = 0.02; // of a GPU's memory: what is free wavers on one that drives a screen

export const preview = { plan: null, settings: {}, findings: [], asking: false };
let question = null;

export const route = (uid, action) => `api/models/${encodeURIComponent(uid)}/${action}`;

export function forgetPlan() {
  question = null;
  Object.assign(preview, { plan: null, settings: {}, findings: [], asking: false });
}

async function ask(asked) {
  if (asked !== question) return;
  const { uid, settings } = asked;
  const answer = await callWithin(PLANNER_MS, route(uid, "plan"), settings).then(
    (plan) => ({ plan, findings: plan.findings }),
    (error) => ({ plan: null, findings: findingsOf(error) }),
  );
  if (asked !== question) return;
  Object.assign(preview, answer, { settings, asking: false });
  if (PASSING.includes(answer.findings[0]?.cause)) setTimeout(ask, RETRY_MS, asked);
  update({});
}

/** Plans again when the settings, the model's files, the server's flags or the GPUs' free memory have changed. */
export function planIfStale({ uid, changed, status }, settings, { machine: { gpus }, defaults }) {
  const key = JSON.stringify([uid, changed, status, settings, defaults, gpus.map((gpu) => gpu.claims)]);
  const hasMoved = (gpu, at) => Math.abs(gpu.available - question.gpus[at].available) > NOTABLE * gpu.total;
  if (key === question?.key && (preview.asking || !gpus.some(hasMoved))) return;
  question = { key, uid, settings, gpus };
  preview.asking = true;
  setTimeout(ask, TYPING_MS, question);
}
