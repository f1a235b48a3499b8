// What the server has, asked for again and again. Views subscribe to it.

import { callWithin } from "./api.js";
import { byId, draw } from "./dom.js";
import { withCode } from "./parts.js";

const POLL_MS = 1000;
const LISTING_MS = 15_000;
export const PLANNER_MS = 200_000; // the server itself gives up on its planner before this
const listeners = [];

export const store = { machine: null, models: null, canLaunch: false, defaults: {}, chosen: null, reachable: true };

export const subscribe = (listener) => listeners.push(listener);

export function update(changes) {
  Object.assign(store, changes);
  for (const listener of listeners) listener(store);
}

const sources = {
  machine: async () => ({ machine: await callWithin(PLANNER_MS, "api/machine") }),
  models: async () => {
    const { models, can_launch, defaults = {} } = await callWithin(LISTING_MS, "api/models");
    return { models, canLaunch: can_launch, defaults };
  },
};
const asked = { machine: 0, models: 0 };
const failures = { machine: null, models: null };

function drawBanner() {
  const failure = failures.models ?? failures.machine;
  const said = failure?.findings?.map(({ message, fix }) => (fix ? `${message} Fix: ${fix}` : message)).join(" ");
  byId("unreachable").hidden = !failure;
  draw(byId("unreachable"), said ?? "The server doesn't answer. Trying again…", withCode);
}

export async function refresh(name) {
  const turn = ++asked[name];
  const changes = await sources[name]().catch((error) => error);
  if (turn !== asked[name]) return; // a later answer is the newer one
  failures[name] = changes instanceof Error ? changes : null;
  drawBanner();
  update({ ...(!failures[name] && changes), reachable: !failures.models });
}

export function startPolling() {
  for (const name of Object.keys(sources)) {
    const poll = async () => {
      if (!document.hidden) await refresh(name).catch(reportError); // a view's bug mustn't end the polling
      setTimeout(poll, POLL_MS);
    };
    poll();
  }
}
