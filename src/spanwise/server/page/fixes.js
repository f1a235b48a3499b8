// Findings beside the launch form: worded as the form is, with a button for each fix that it can make.

import { byId, make } from "./dom.js";
import { cardName, finding, withCode } from "./parts.js";
import { asTexts, changeTexts, FIELDS, form, inWords, readTexts } from "./settings.js";
import { store } from "./store.js";

const LIST_OF_REMEDIES = "any one of these makes it fit:";
const FLAG = /--([a-z][a-z-]*)(?: ([\w,]*\w))?/g;
const SERVER_FLAG = /--(trust-remote-code|attention|hang-timeout|enforce-eager)\b/;
const OTHER_WEIGHTS = /original|in its place/; // such a fix is for another checkpoint, so no setting of this one makes it
const TO_LEAVE_OUT = /leave out (?:the |--)([a-z-]+)|leave --([a-z-]+) out|--([a-z-]+)(?: \w+)? (?:is ignored|can't be used)/;

const nameOf = (flag) => flag.replaceAll("-", "_");
const asSetting = ([name, value]) => `${FIELDS.get(name).label}: ${value === "" ? "default" : inWords(value)}`;

/** The value that a word after a flag gives its field. Undefined if it is just the sentence's next word. */
function valueFor({ choices }, word) {
  if (choices) return choices.find((choice) => choice === word);
  return /^\d+$/.test(word) ? Number(word) : undefined;
}

function inFormWords(text) {
  const reword = (whole, flag, word) => {
    const field = FIELDS.get(nameOf(flag));
    if (!field) return whole;
    const value = valueFor(field, word);
    return value === undefined ? `“${field.label}”${word ? ` ${word}` : ""}` : `“${asSetting([field.name, value])}”`;
  };
  const rewordProse = (part) => (/^(`|spanwise )/.test(part) ? part : part.replace(FLAG, reword));
  return text.split(/(`[^`]*`)/).map(rewordProse).join("").replace("leave out the dtype", "let Spanwise choose the precision");
}

function settingButton(settings) {
  const onclick = () => {
    changeTexts(asTexts(settings));
    byId("plan").focus({ preventScroll: true }); // the button goes with the old plan
    form.dispatchEvent(new Event("input"));
  };
  return make("button.remedy", { type: "button", onclick }, Object.entries(settings).map(asSetting).join(" + "));
}

function remedy({ text, options, new_gpus: cards }) {
  const changes = Object.entries(options);
  const settings = changes.filter(([name]) => FIELDS.has(name));
  const flags = changes.filter(([name]) => !FIELDS.has(name));
  const cost = text.split(", ").slice(1).join(", ");
  if (!cards.length && !flags.length) return make("li.row", {}, settingButton(options), cost && make("span.muted", {}, cost));
  const steps = [
    cards.length && `${cards.length} more ${cards.length > 1 ? "GPUs" : "GPU"} like the ${cardName(cards[0])}`,
    ...flags.map(([name, value]) => {
      const flag = `--${name.replaceAll("_", "-")}`;
      return value === null ? `the server started without \`${flag}\`` : `the server started with \`${flag} ${value}\``;
    }),
    ...settings.map((setting) => `“${asSetting(setting)}”`),
  ];
  return make("li", {}, withCode(steps.filter(Boolean).join(" and ")), cost && `, ${cost}`);
}

/** The changes of one setting that a finding's words call for. */
function settingsIn({ cause, message, fix }) {
  const unwanted = nameOf(`${message} ${fix}`.match(TO_LEAVE_OUT)?.slice(1).find(Boolean) ?? "");
  if (FIELDS.has(unwanted)) {
    const undoing = FIELDS.get(unwanted).choices?.find((choice) => choice === "auto" || choice === null);
    return [{ [unwanted]: undoing === undefined || store.defaults[unwanted] === undoing ? "" : undoing }];
  }
  if (cause === "chat-template") return FIELDS.get("chat_template").choices.filter(Boolean).map((name) => ({ chat_template: name }));
  if (OTHER_WEIGHTS.test(fix) || fix.includes("spanwise ")) return [];
  return [...fix.matchAll(FLAG)].flatMap(([, flag, word]) => {
    const value = FIELDS.has(nameOf(flag)) ? valueFor(FIELDS.get(nameOf(flag)), word) : undefined;
    return value === undefined ? [] : [{ [nameOf(flag)]: value }];
  });
}

const isChange = (settings) => Object.entries(asTexts(settings)).some(([name, text]) => (readTexts()[name] ?? "") !== text);

function reworded({ message, fix = "", ...rest }) {
  const possible = fix.replace(/, or name \w+: --tokenizer PATH/, ""); // a server of a folder refuses that flag
  const where = SERVER_FLAG.test(fix) ? " (a flag for starting the server, which this page can't set)" : "";
  return { ...rest, message: inFormWords(message), fix: inFormWords(possible) + where };
}

/** For a model whose form is hidden, since it runs. */
export const findingsInFormWords = (list) => list.map((each) => finding(reworded(each)));

/** `plan` is that of the form as it stands. An earlier plan's remedies may no longer work, and are left out. */
export const findingsWithFixes = (list, plan) =>
  list.map((each) => {
    if (each.fix?.startsWith(LIST_OF_REMEDIES)) {
      const remedies = plan?.findings.some(({ message }) => message === each.message) ? plan.remedies : [];
      const fix = remedies.length ? LIST_OF_REMEDIES : "";
      return finding({ ...each, fix }, fix && make("ul.remedies", {}, remedies.map(remedy)));
    }
    const buttons = settingsIn({ fix: "", ...each }).filter(isChange).map(settingButton);
    const { fix, ...rest } = reworded(each);
    const isTheButton = buttons.length === 1 && (!fix || fix === `“${buttons[0].textContent}”`);
    if (isTheButton) return finding(rest, make("div.row", {}, make("b", {}, "Fix:"), buttons));
    return finding({ ...rest, fix }, make("div.row", {}, buttons));
  });
