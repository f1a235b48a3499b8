// What the server has, asked for again and again. Views subscribe to it.

import { call } from "./api.js";
import { byId } from "./dom.js";

const POLL_MS = 1000;
const listeners = [];

export const store = { machine: null, models: null, canLaunch: false, chosen: null };

export const subscribe = (listener) => listeners.push(listener);

export function update(changes) {
  Object.assign(store, changes);
  for (const listener of listeners) listener(store);
}

const sources = {
  machine: async () => ({ machine: await call("api/machine") }),
  models: async () => {
    const { models, can_launch } = await call("api/models");
    return { models, canLaunch: can_launch };
  },
};
const asked = { machine: 0, models: 0 };

export async function refresh(name) {
  const turn = ++asked[name];
  const changes = await sources[name]().catch((error) => error);
  if (turn !== asked[name]) return; // a later answer is the newer one
  const banner = byId("unreachable");
  banner.hidden = !(changes instanceof Error);
  banner.textContent = changes.findings?.map(({ message, fix }) => `${message} ${fix}`).join(" ") ?? "The server doesn't answer.";
  if (banner.hidden) update(changes);
}

export function startPolling() {
  for (const name of Object.keys(sources)) {
    const poll = async () => {
      if (!document.hidden) await refresh(name);
      setTimeout(poll, POLL_MS);
    };
    poll();
  }
}
