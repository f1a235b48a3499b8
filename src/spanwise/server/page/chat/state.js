// The conversations, and which is open. Every change is stored, and told to this server's other tabs.

import { isBlank, newChat, titleOf } from "./conversation.js";
import { notify } from "./notices.js";
import { deleteChat, listChats, readChat, writeChat, writeDraft } from "./storage.js";
import { hear, tell } from "./tabs.js";
import { isWrittenHere, stopWriting } from "./writing.js";

const OPEN = "spanwise-open-chat";
const listeners = [];
const inMemory = new Set(); // those that this tab has opened, which may be ahead of what is stored
const deleted = new WeakSet(); // the end of an answer mustn't bring one back
let stored = [];

export let chat = newChat();

export const onChange = (listener) => listeners.push(listener);

/** `only` is a message, if nothing else has changed. */
export const redraw = (only) => listeners.forEach((listener) => listener(only));

const held = (id) => [...inMemory].find((each) => each.id === id);
const find = async (id) => held(id) ?? (await readChat(id).catch(complain));

export const chats = () => [...inMemory, ...stored.filter(({ id }) => !held(id))].sort((a, b) => b.updated - a.updated);

function complain(error) {
  notify(`This browser can't keep your chats (${error.message || error.name}). Export those that you need.`, { topic: "storage" });
}

export function open(next) {
  const left = chat;
  chat = next;
  sessionStorage.setItem(OPEN, chat.id);
  if (left !== next && inMemory.has(left) && isBlank(left)) erase(left);
  redraw();
}

export async function openStored(id) {
  const found = await find(id);
  if (!found) return;
  inMemory.add(found);
  open(found);
}

export const startChat = (model = chat.model) => open(newChat({ model, settings: chat.settings }));

/** Call this after changing a conversation. */
export async function save(changed = chat) {
  if (deleted.has(changed)) return;
  const { id } = Object.assign(changed, { title: titleOf(changed), updated: Date.now() });
  inMemory.add(changed);
  redraw();
  await writeChat(changed).catch(complain);
  if (changed.id !== id) notify("Another tab changed this chat at the same time. Both are in the list.", { tone: "note" });
  sessionStorage.setItem(OPEN, chat.id);
  tell("changed", { id: changed.id });
}

export function saveDraft(draft) {
  chat.draft = draft;
  tell("draft", { id: chat.id, draft });
  writeDraft(chat).catch(complain);
  if (!chat.messages.length) save(); // its title is its draft
}

async function erase(gone, news = "deleted") {
  deleted.add(gone);
  inMemory.delete(gone);
  stored = stored.filter(({ id }) => id !== gone.id);
  if (gone === chat) startChat();
  redraw();
  await stopWriting(gone);
  await deleteChat(gone.id).catch(complain);
  tell(news, { id: gone.id });
}

export async function remove(id) {
  const gone = await find(id);
  if (!gone) return;
  await erase(gone);
  const undo = () => {
    deleted.delete(gone);
    save(gone);
    open(gone);
  };
  notify(`Deleted “${gone.title}”.`, { tone: "note", topic: id, action: ["Undo", undo] });
}

async function relist() {
  stored = await listChats();
  redraw();
}

hear("changed", async ({ id }) => {
  const [before, now] = [held(id), held(id) && (await readChat(id))];
  if (now && !isWrittenHere(before)) Object.assign(before, now, { draft: before.draft });
  await relist();
});
hear("draft", ({ id, draft }) => {
  if (held(id)) held(id).draft = draft;
  redraw();
});
hear("deleted", ({ id }) => (held(id) ? erase(held(id), "changed") : relist())); // this tab may have just written it again
hear("writing", () => redraw());

/** Opens what this tab had open, or in a new tab the latest, unless the user has begun or opened another meanwhile. */
export async function restore() {
  const first = chat;
  await relist().catch(complain);
  const found = await find(sessionStorage.getItem(OPEN) ?? chats()[0]?.id ?? "");
  if (!found || chat !== first || !isBlank(first)) return;
  inMemory.add(found);
  open(found);
}
