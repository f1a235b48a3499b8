// The answers that are being written, by this tab or by another.

import { hear, tell } from "./tabs.js";

const here = new Map(); // from a conversation to its `{ id, answerId, stop }`; `id` is the one that it had at first
const elsewhere = new Map(); // from a conversation's id to its answer's

export const isWrittenHere = (chat) => here.has(chat);

/** The id of the answer that is being written in a conversation, if one is. */
export const beingWritten = (chat) => here.get(chat)?.answerId ?? elsewhere.get(chat.id);

export const isBusy = (chat) => beingWritten(chat) !== undefined;

export function beginWriting(chat, answer, stop) {
  here.set(chat, { id: chat.id, answerId: answer.id, stop });
  tell("writing", { id: chat.id, answerId: answer.id });
}

export function endWriting(chat) {
  tell("writing", { id: here.get(chat).id });
  here.delete(chat);
}

export async function stopWriting(chat) {
  if (elsewhere.delete(chat.id)) tell("stop", { id: chat.id });
  await here.get(chat)?.stop();
}

hear("writing", ({ id, answerId }) => (answerId === undefined ? elsewhere.delete(id) : elsewhere.set(id, answerId)));
hear("stop", (asked) => here.forEach(({ id, stop }) => id === asked.id && stop()));
hear("hello", () => here.forEach(({ id, answerId }) => tell("writing", { id, answerId })));
addEventListener("pagehide", () => here.forEach(({ id }) => tell("writing", { id })));
tell("hello");
