// The conversation's model: choosing it, and saying why it can't answer now.

import { byId, draw, make } from "../dom.js";
import { store, update } from "../store.js";
import { chat, onChange, save } from "./state.js";

const picker = byId("chat-model");

/** A model that is loading hasn't said yet what it can do. */
const mayChat = ({ status, abilities, task }) =>
  status !== "stopped" && status !== "failed" && (abilities?.includes("chat") ?? !["embed", "rerank"].includes(task));

const candidates = () => store.models?.filter(mayChat) ?? [];

/** What a conversation keeps of a model. */
export const named = ({ uid, name }) => ({ uid, name });

/** The conversation's model as the server lists it, if it does. */
export const listedModel = () => store.models?.find(({ uid }) => uid === chat.model?.uid);

export function readyModel() {
  const model = listedModel();
  return model?.status === "ready" && mayChat(model) ? model : null;
}

/** For a new conversation: the last one's, if that still runs. */
export const usualModel = () => (candidates().some(({ uid }) => uid === chat.model?.uid) ? chat.model : null);

function obstacle() {
  if (!store.models || readyModel()) return null;
  if (!chat.model) return "No model that chats is running. A base model needs a chat template.";
  const { name } = chat.model;
  const { status, progress } = listedModel() ?? {};
  const share = progress?.loaded ? ` (${Math.round(100 * progress.loaded)}%)` : "";
  const sentences = {
    loading: `${name} is loading${share}…`,
    restarting: `${name} is restarting${share}…`,
    failed: `${name} has failed.`,
    stopped: `${name} is stopped. Launch it again, or choose another above.`,
    ready: `${name} has no chat template.`,
  };
  return sentences[status] ?? `This server has no model ${name}. Choose another above.`;
}

function drawPicker() {
  const offered = candidates().map(({ uid, name, status }) => ({ uid, name, status }));
  if (chat.model && !offered.some(({ uid }) => uid === chat.model.uid)) {
    offered.unshift({ ...chat.model, status: store.models ? (listedModel()?.status ?? "not here") : "ready" });
  }
  const option = ({ uid, name, status }) => make("option", { value: uid }, status === "ready" ? name : `${name} (${status})`);
  draw(picker, offered, () => (offered.length ? offered.map(option) : make("option", { value: "" }, "No model")));
  picker.disabled = !offered.length;
  if (picker.value !== (chat.model?.uid ?? "")) picker.value = chat.model?.uid ?? "";
}

function showCard() {
  if (listedModel()) update({ chosen: chat.model.uid });
}

onChange(() => {
  const first = candidates().find(({ status }) => status === "ready") ?? candidates()[0];
  if (first) chat.model ??= named(first);
  drawPicker();
  draw(byId("chat-status"), obstacle(), (text) => text && [text, " ", make("a", { href: "#models", onclick: showCard }, "Open Models")]);
});

picker.onchange = () => {
  chat.model = named(store.models.find(({ uid }) => uid === picker.value) ?? chat.model);
  save();
};
