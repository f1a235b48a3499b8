// One message in the transcript, with what can be done to it. Each part is redrawn only when it changes.

import { draw, make } from "../dom.js";
import { findingsInFormWords } from "../fixes.js";
import { count, findings } from "../parts.js";
import { store } from "../store.js";
import { copy } from "./clipboard.js";
import { answerTo, canAsk } from "./composer.js";
import { isText, picturesOf, switchTo, textOf, versionsOf } from "./conversation.js";
import { editor, isBeingEdited } from "./editor.js";
import { markdown } from "./markdown.js";
import { stayPut } from "./scrolling.js";
import { chat, save } from "./state.js";
import { beingWritten, isBusy } from "./writing.js";

const ENDINGS = new Map([
  ["stopped", "You stopped this answer."],
  ["model-stopped", "The model was stopped before this answer ended."],
  ["length", "Cut off: the answer reached the length that is set under Settings."],
  ["context", "Cut off: the answer reached the end of the context."],
  ["broken", "The connection broke off before this answer ended."],
  ["unfinished", "Unfinished: the page was left while this answer was being written."],
  ["empty", "The model ended without writing an answer."],
  ["failed", "This answer failed."],
]);

const image = ({ url, name }) => make("img", { src: url, alt: name });
const action = (label, onclick, properties) => make("button.quiet", { onclick, ...properties }, label);

const endingOf = ({ ending, findings: found = [] }) => [
  ENDINGS.has(ending) && make("p", {}, ENDINGS.get(ending)),
  (store.canLaunch ? findingsInFormWords : findings)(found),
];

function versionSwitch(message) {
  const versions = versionsOf(chat, message);
  const at = versions.indexOf(message);
  const step = (label, ariaLabel, version) => {
    const show = () => {
      stayPut();
      switchTo(chat, version);
      save();
      document.querySelector(`#turn-${version.id} [aria-label="${ariaLabel}"]`).focus();
    };
    return action(label, version && show, { ariaLabel, ariaDisabled: String(!version) });
  };
  if (versions.length < 2) return null;
  const [previous, next] = [step("‹", "Previous version", versions[at - 1]), step("›", "Next version", versions[at + 1])];
  return make("span.versions", {}, previous, `${at + 1}/${versions.length}`, next);
}

/** `own` is the button that only this kind of message has. */
function drawActions(element, message, own) {
  draw(element, [isBusy(chat), canAsk(), chat.messages.length], () => [
    !isBusy(chat) && versionSwitch(message),
    action("Copy", ({ target }) => copy(textOf(chat.messages[message.id]), target)),
    own && action(...own, { disabled: !canAsk() }),
  ]);
}

function question({ id, role, parts }) {
  const words = make("div.bubble", {}, parts.map((part) => (isText(part) ? part && make("p", {}, part) : image(part))));
  const actions = make("div.row.actions");
  const element = make(`article.turn.${role}`, { id: `turn-${id}` }, words, actions);
  const openEditor = () => editor(chat.messages[id], element, () => actions.lastChild.focus());
  const edit = () => {
    stayPut();
    openEditor().focus();
  };
  if (isBeingEdited(chat.messages[id])) openEditor();
  return { element, update: (message) => drawActions(actions, message, role === "user" && ["Edit", edit]) };
}

function answer({ id, parent, parts }) {
  const [[words, showWords], [thoughts, showThoughts]] = [markdown(), markdown()];
  const summary = make("summary", { onclick: () => void stayPut() });
  const reasoning = make("details.reasoning", {}, summary, thoughts);
  const [notes, ending, facts, actions] = ["div.notes", "div.ending.stack.tight", "span.facts", "span.row"].map((each) => make(each));
  const [pictures, footer] = [picturesOf({ parts }).map(image), make("div.row.actions", {}, facts, actions)];
  const element = make("article.turn.assistant", { id: `turn-${id}` }, notes, reasoning, pictures, words, ending, footer);
  const regenerate = () => answerTo(() => chat.messages[parent]);

  function update(message) {
    const isWriting = beingWritten(chat) === id;
    const { model, tokens, speed } = message;
    element.ariaBusy = String(isWriting);
    draw(notes, Object.values(message.notes ?? {}), (texts) => texts.map((text) => make("p", {}, text)));
    reasoning.hidden = !message.reasoning?.trim();
    draw(summary, isWriting && !textOf(message), (isThinking) => (isThinking ? "Reasoning…" : "Reasoning"));
    if (reasoning.open) showThoughts(message.reasoning);
    showWords(textOf(message));
    draw(ending, [isWriting, message.ending, store.canLaunch], () => !isWriting && endingOf(message));
    const measured = [model, tokens > 1 && `${count(tokens)} tokens`, speed > 0 && `${speed.toFixed(1)} tokens/s`];
    draw(facts, measured.filter(Boolean).join(" · "), (text) => text);
    drawActions(actions, message, chat.messages[parent]?.role === "user" && ["Regenerate", regenerate]);
  }

  reasoning.ontoggle = () => update(chat.messages[id]);
  return { element, update };
}

/** An element, and the function that brings it up to date. */
export const turn = (message) => (message.role === "assistant" ? answer(message) : question(message));
