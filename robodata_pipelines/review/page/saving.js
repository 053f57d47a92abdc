// The decisions that are not saved yet. Each is sent until the server has it, and outlasts the tab in localStorage.

import { post } from "./api.js";
import { banner, button, element, report } from "./dom.js";

const STORED = "unsaved ";
const PATIENCE_MILLISECONDS = 2000;

/** Oldest first. An entry has its `dataset`, the `body` of its request, a `title`, and a text for when it is `done`. */
const unsaved = Object.keys(localStorage)
  .filter((key) => key.startsWith(STORED))
  .map((key) => ({ ...JSON.parse(localStorage[key]), mayBeSaved: true }))
  .sort((first, second) => first.time - second.time);
let sending = Promise.resolve();
let isQueued = false;
let drawn = "";

/** The page sets these. */
export const listeners = { onChange() {}, onSaved() {} };
export const isSaving = () => unsaved.some((entry) => !entry.error?.isFinal);
const isBulk = (entry) => Boolean(entry.body?.query);
const idsOf = (entry) => Object.keys(entry.body?.changes ?? {});
const overlap = (first, second) => idsOf(first).some((id) => second.body?.changes?.[id]);

/** The row as it will be once all is saved. */
export function withUnsaved(row, dataset) {
  let result = row;
  for (const entry of unsaved) {
    const change = entry.dataset === dataset && !entry.error?.isFinal && entry.body.changes?.[row.id];
    if (change) result = { ...row, decided: { ...result.decided, ...change }, isUnsaved: true, error: entry.error };
  }
  return result;
}

/** With an `error` that is final, it is only listed. */
export function add(values) {
  const token = crypto.getRandomValues(new Uint32Array(3)).join("-");
  const entry = { ...values, token, time: performance.timeOrigin + performance.now() };
  unsaved.push(entry);
  store(entry);
  setTimeout(draw, PATIENCE_MILLISECONDS + 50);
  changed();
  send();
  return entry;
}

function store(entry) {
  try {
    localStorage[STORED + entry.token] = JSON.stringify(entry);
  } catch {
    // The undo of many thousands does not fit. It is still sent, and leaving the page asks first.
  }
}

export function remove(entry) {
  if (unsaved.includes(entry)) unsaved.splice(unsaved.indexOf(entry), 1);
  localStorage.removeItem(STORED + entry.token);
  changed();
}

/** Resolves when every entry has had one more try. */
export function send() {
  if (!isQueued) sending = sending.then(sendAll).catch(reportError);
  isQueued = true;
  return sending;
}

async function sendAll() {
  isQueued = false;
  const failed = [];
  for (const entry of [...unsaved]) {
    if (entry.error?.isFinal || !unsaved.includes(entry)) continue;
    // Decisions on one episode are saved in their order.
    const earlier = failed.find(
      (other) => !other.error.isRefusal || isBulk(other) || isBulk(entry) || overlap(other, entry),
    );
    if (earlier) fail(entry, earlier.error);
    else await sendOne(entry);
    if (entry.error && !entry.error.isFinal) failed.push(entry);
  }
}

async function sendOne(entry) {
  try {
    entry.answer = await post("decide", { dataset: entry.dataset }, { ...entry.body, token: entry.token });
  } catch (error) {
    entry.mayBeSaved ||= !error.isRefusal;
    return fail(entry, error);
  }
  entry.error = undefined;
  const replaced = (other) => other.error?.isConflict && other.field === entry.field && overlap(other, entry);
  listeners.onSaved(entry);
  for (const other of [entry, ...unsaved.filter(replaced)]) remove(other);
  report(entry.answer.left || entry.answer.gone ? `${entry.done}, where nothing had changed since.` : `${entry.done}.`);
}

function fail(entry, error) {
  if (!entry.error) report("");
  entry.error = { ...error, message: error.message };
  if (unsaved.includes(entry)) store(entry);
  changed();
}

function dismiss(entry) {
  entry.isDismissed = true;
  remove(entry);
}

function overrule(entry) {
  entry.body = { ...entry.body, seen: {} };
  entry.error = undefined;
  store(entry);
  changed();
  send();
}

function changed() {
  draw();
  listeners.onChange();
}

function draw() {
  const late = unsaved.filter((entry) => entry.error || Date.now() - entry.time >= PATIENCE_MILLISECONDS);
  const texts = late.map(({ title, error }) =>
    error ? [`${title} was not saved. `, error.message] : [`${title} was not saved yet. `, "The server is slow."],
  );
  // A button that is replaced under the pointer loses its click.
  const signature = JSON.stringify([late.map((entry) => entry.token), texts]);
  if (signature === drawn) return;
  drawn = signature;
  const item = (entry, place) => {
    const text = element("span", "gap", element("strong", "", texts[place][0]), texts[place][1]);
    const anyway = entry.error?.isConflict && button("Save anyway", () => overrule(entry));
    return element("li", "", text, anyway, entry.error && button("Dismiss", () => dismiss(entry)));
  };
  banner("unsaved", ...late.map(item));
}

// Another tab has saved or dismissed it.
window.onstorage = ({ key, newValue }) => {
  const entry = newValue === null && unsaved.find(({ token }) => STORED + token === key);
  if (entry) remove(Object.assign(entry, { mayBeSaved: true }));
};
window.addEventListener("beforeunload", (event) => isSaving() && event.preventDefault());
draw();
