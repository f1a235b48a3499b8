// What was typed into the launch form for each model, kept in the browser.

const KEY = "spanwise-settings";
const VERSION = 1;
const unsaved = new Map(); // by uid, where the browser's storage is full, off, or in a later release's format

function stored() {
  try {
    return JSON.parse(localStorage.getItem(KEY)) ?? {};
  } catch {
    return {};
  }
}

const models = ({ version, models }) => new Map(version === VERSION ? Object.entries(models ?? {}) : []);

/** The text of each field that isn't empty, by its name. Undefined if nothing was ever typed for this model. */
export const typedFor = (uid) => unsaved.get(uid) ?? models(stored()).get(uid);

export function keepTyped(uid, texts) {
  const before = stored();
  unsaved.set(uid, texts);
  if (before.version > VERSION) return;
  try {
    localStorage.setItem(KEY, JSON.stringify({ version: VERSION, models: Object.fromEntries(models(before).set(uid, texts)) }));
    unsaved.delete(uid);
  } catch {
    // It lasts until the page is closed.
  }
}
