// Conversations in the browser's IndexedDB. A draft has a store of its own, so that a keystroke rewrites no pictures.

import { newId } from "./conversation.js";

const VERSION = 1; // a later one must migrate in `onupgradeneeded`
const TAB = newId();
let writes = 0;
let database = null;

const resultOf = (request) =>
  new Promise((resolve, reject) =>
    Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }),
  );

async function connect() {
  const request = indexedDB.open("spanwise", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listed", ["updated", "title"]);
    request.result.createObjectStore("drafts");
  };
  const opened = await resultOf(request);
  opened.onversionchange = () => opened.close();
  return opened;
}

/** What `work` returns, once its transaction is complete. */
async function transact(mode, work) {
  const transaction = (await (database ??= connect())).transaction(["chats", "drafts"], mode);
  const complete = new Promise((resolve, reject) =>
    Object.assign(transaction, { oncomplete: resolve, onabort: () => reject(transaction.error) }),
  );
  const [result] = await Promise.all([work(transaction.objectStore("chats"), transaction.objectStore("drafts")), complete]);
  return result;
}

/** Each conversation's `id`, `title` and `updated`, without reading its messages. */
export const listChats = () =>
  transact("readonly", async (chats) => {
    const [request, listed] = [chats.index("listed").openKeyCursor(), []];
    for (let cursor; (cursor = await resultOf(request)); cursor.continue()) {
      listed.push({ id: cursor.primaryKey, updated: cursor.key[0], title: cursor.key[1] });
    }
    return listed;
  });

export const readChat = (id) =>
  transact("readonly", async (chats, drafts) => {
    const [chat, draft = ""] = await Promise.all([resultOf(chats.get(id)), resultOf(drafts.get(id))]);
    return chat && { ...chat, draft };
  });

/** If another tab has changed the conversation since it was read, both are kept: this one gets a new `id`. */
export const writeChat = (chat) =>
  transact("readwrite", async (chats, drafts) => {
    const stored = await resultOf(chats.get(chat.id));
    const isAnothers = stored?.id === chat.id && stored.revision !== chat.revision && !stored.revision.startsWith(TAB);
    if (isAnothers) chat.id = newId();
    chat.revision = `${TAB}/${++writes}`;
    const { draft, ...rest } = chat;
    chats.put(rest);
    if (!stored || isAnothers) drafts.put(draft, chat.id);
  });

export const writeDraft = ({ id, draft }) => transact("readwrite", (_, drafts) => drafts.put(draft, id));

export const deleteChat = (id) => transact("readwrite", (...stores) => stores.forEach((store) => store.delete(id)));
