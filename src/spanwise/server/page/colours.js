// A colour for each running model: its uid picks it, and no two share one.

const PALETTE = ["#3b7ce8", "#ef8a1f", "#2fa65a", "#d9459b", "#8f5fe8", "#17b3c1", "#d4bd1a", "#e04b3f", "#9a6a42", "#a3cf62"];
const GOLDEN_ANGLE = 137.5;
const given = new Map();

const hash = (text) => [...text].reduce((sum, character) => (sum * 31 + character.codePointAt(0)) >>> 0, 0);

/** A Map from uid to colour. A model keeps its colour for as long as it is among `uids`. */
export function coloursOf(uids) {
  for (const uid of given.keys()) if (!uids.includes(uid)) given.delete(uid);
  for (const uid of [...new Set(uids)].filter((each) => !given.has(each)).sort()) {
    const [first, taken] = [hash(uid) % PALETTE.length, new Set(given.values())];
    const free = [...PALETTE.slice(first), ...PALETTE.slice(0, first)].find((colour) => !taken.has(colour));
    given.set(uid, free ?? `oklch(0.55 0.12 ${(hash(uid) * GOLDEN_ANGLE) % 360})`);
  }
  return given;
}
