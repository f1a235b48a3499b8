// The box that a message is written in, with its pictures, Send and Stop.

import { byId, draw, make } from "../dom.js";
import { ask } from "./answer.js";
import { add } from "./conversation.js";
import { listedModel, readyModel } from "./model.js";
import { clearErrors, notify } from "./notices.js";
import { readPicture } from "./pictures.js";
import { follow } from "./scrolling.js";
import { settingsAreValid } from "./settings.js";
import { chat, onChange, redraw, save, saveDraft } from "./state.js";
import { isBusy, stopWriting } from "./writing.js";

const field = byId("message");
let attaching = Promise.resolve(); // files are taken in order, and a message waits for its own
let refused = 0;

export const focusComposer = () => field.focus({ preventScroll: true });

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** For someone who may only have come to read, whose screen a keyboard would cover. */
export const offerComposer = () => isTouchScreen() || focusComposer();

export const canAsk = () => Boolean(readyModel()) && !isBusy(chat);

/** Asks the question that `pose` returns, if an answer can be had now. */
export function answerTo(pose) {
  if (!canAsk() || !settingsAreValid()) return;
  clearErrors();
  ask(chat, pose(), readyModel());
  follow();
  focusComposer();
}

/** On a touch screen, Enter starts a line. */
export const meansSend = ({ key, shiftKey, isComposing }) =>
  key === "Enter" && !shiftKey && !isComposing && !isTouchScreen();

/** Nothing is known of a model that isn't running, so it is given the benefit of the doubt. */
function checkRoom({ attached }) {
  const { name, images = Infinity } = listedModel() ?? {};
  if (!images) throw new Error(`${name} takes no pictures.`);
  if (attached.length < images) return;
  throw new Error(`${name} was launched for ${images} at a time. Send it with the next message.`);
}

export function attach(file) {
  const target = chat;
  attaching = attaching.then(async () => {
    try {
      checkRoom(target);
      target.attached.push(await readPicture(file));
      save(target);
    } catch (error) {
      refused += 1;
      notify(`${file.name} wasn't attached: ${error.message}`);
    }
  });
}

async function send() {
  const [target, refusedBefore] = [chat, refused];
  await attaching;
  const parts = [...chat.attached, chat.draft.replace(/^\s*\n/, "").trimEnd()];
  if (chat !== target || refused > refusedBefore || !parts.some(Boolean)) return;
  answerTo(() => {
    const question = add(chat, { role: "user", parts });
    chat.attached = [];
    saveDraft("");
    return question;
  });
}

function attachment({ name, url }, index) {
  const remove = () => {
    chat.attached.splice(index, 1);
    save();
    focusComposer();
  };
  const properties = { type: "button", ariaLabel: `Remove ${name}`, onclick: remove };
  return make("button.attachment", properties, make("img", { src: url, alt: "" }), make("span", {}, name), "✕");
}

onChange(() => {
  if (field.value !== chat.draft) field.value = chat.draft;
  byId("send").ariaDisabled = String(!canAsk());
  byId("stop-answer").hidden = !isBusy(chat);
  byId("attach").hidden = listedModel()?.images === 0;
  const attached = chat.attached.map(({ name, url }) => [name, url.length]);
  draw(byId("attached"), attached, () => chat.attached.map(attachment));
});

field.oninput = () => saveDraft(field.value);
field.onkeydown = (event) => {
  if (!meansSend(event)) return;
  event.preventDefault();
  send();
};
field.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!types.includes("text/rtf")) for (const file of files) attach(file); // office programs add a picture of their text
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("composer-actions").onmousedown = (event) => {
  event.preventDefault(); // or the second click of two would take the focus away
  focusComposer();
};
byId("stop-answer").onclick = () => {
  stopWriting(chat).then(() => redraw());
  focusComposer();
};
byId("attach").onclick = () => byId("picture").click();
byId("picture").onchange = ({ target }) => {
  for (const file of target.files) attach(file);
  target.value = "";
  focusComposer();
};
