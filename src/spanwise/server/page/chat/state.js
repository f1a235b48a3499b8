// The conversations, and which is open. Every change is stored, and told to this server's other tabs.

import { newChat, titleOf } from "./conversation.js";
import { notify } from "./notices.js";
import { deleteChat, listChats, readChat, writeChat, writeDraft } from "./storage.js";

const OPEN = "spanwise-open-chat";
const otherTabs = new BroadcastChannel("spanwise-chats");
const listeners = [];
const inMemory = new Set(); // those that this tab has opened, which may be ahead of what is stored
let stored = [];

export let chat = newChat();
export const answering = new Map(); // from a conversation to the `{ answer, stop }` that is being written in it

export const onChange = (listener) => listeners.push(listener);
export const redraw = () => listeners.forEach((listener) => listener());

const held = (id) => [...inMemory].find((each) => each.id === id);

export const chats = () => [...inMemory, ...stored.filter(({ id }) => !held(id))].sort((a, b) => b.updated - a.updated);

function complain(error) {
  notify(`This browser can't keep your chats (${error.message || error.name}). Export those that you need.`, { topic: "storage" });
}

function remember() {
  sessionStorage.setItem(OPEN, chat.id);
}

export function open(next) {
  chat = next;
  remember();
  redraw();
}

const find = async (id) => held(id) ?? (await readChat(id).catch(complain));

export async function openStored(id) {
  const found = await find(id);
  if (!found) return;
  inMemory.add(found);
  open(found);
}

export const startChat = (model = chat.model) => open(newChat({ model, settings: chat.settings }));

/** Call this after changing a conversation. */
export async function save(changed = chat) {
  Object.assign(changed, { title: titleOf(changed), updated: Date.now() });
  inMemory.add(changed);
  redraw();
  await writeChat(changed).catch(complain);
  remember();
  otherTabs.postMessage(changed.id);
}

export function saveDraft(text) {
  chat.draft = text;
  if (chat.messages.length) writeDraft(chat).catch(complain);
  else save();
}

export async function remove(id) {
  const gone = await find(id);
  if (!gone) return;
  await answering.get(gone)?.stop();
  inMemory.delete(gone);
  stored = stored.filter((each) => each.id !== id);
  if (gone.id === chat.id) startChat();
  redraw();
  await deleteChat(id).catch(complain);
  otherTabs.postMessage(id);
  const undo = () => save(gone).then(() => open(gone));
  notify(`Deleted “${gone.title}”.`, { tone: "note", action: ["Undo", undo] });
}

async function relist() {
  stored = await listChats();
  redraw();
}

otherTabs.onmessage = async ({ data: id }) => {
  const [before, now] = [held(id), held(id) && (await readChat(id))];
  if (before && !answering.has(before)) {
    if (now) Object.assign(before, now, before === chat && { draft: chat.draft });
    else inMemory.delete(before);
  }
  await relist();
};

/** Opens what this tab had open, or in a new tab the latest. */
export async function restore() {
  await relist().catch(complain);
  await openStored(sessionStorage.getItem(OPEN) ?? chats()[0]?.id ?? "");
}
