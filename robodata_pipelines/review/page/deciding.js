// Asks for what a decision needs, hands it over to be saved, and can take it back.

import { byId, counted, report } from "./dom.js";
import { Question } from "./question.js";
import { add, remove, send } from "./saving.js";

const WORDS = {
  keep: { noun: "decision to keep", done: "Kept" },
  drop: { noun: "drop of", done: "Dropped" },
  task: { noun: "new task of", done: "Changed the task of" },
  accept: { noun: "proposal for" },
  clear: { noun: "clearing of", done: "Cleared the decision on" },
};
const history = [];
let lastReason = "";

/** Opens the dialog, if the action has one. */
export function questionFor(action, isForAll) {
  if (action === "accept") return new Question("Propose subtasks…", "Accept", false);
  if (action === "drop") return new Question("Drop…", "Drop", true);
  if (action === "task") return new Question("The task of…", "Save", true);
  return isForAll ? new Question("Keep…", "Keep", false) : undefined;
}

/** The fields to change, or null if the user backs out. `row` is absent for all that the filter shows. */
async function changeFor(action, question, subject, row) {
  if (action === "clear") return { decision: "", reason: "" };
  if (action === "keep") {
    const text = await question?.ask({
      title: `Keep ${subject}?`,
      note: "That also brings back those that are dropped.",
    });
    return text === null ? null : { decision: "keep", reason: "" };
  }
  if (action === "task") {
    const note = row?.is_archived
      ? "Its recording is archived. After the next build, the old task comes back only if you type it again."
      : "Leave it empty for the task that was recorded.";
    const task = await question.ask({ title: `The task of ${subject}`, note, value: row?.decided.task || row?.task });
    return task === null ? null : { task };
  }
  const note = row?.is_archived
    ? "Its recording is archived, so the build that applies this deletes the only copy. Why drop it?"
    : "Why? No recording is deleted.";
  const reason = await question.ask({ title: `Drop ${subject}`, note, value: row?.decided.reason || lastReason });
  lastReason = reason ?? lastReason;
  return reason === null ? null : { decision: "drop", reason };
}

/** Resolves to whether the user went ahead. It does not wait for the server. */
export async function decide(action, question, page, row) {
  const { dataset, ...query } = page.query;
  const subject = row ? row.source : counted(page.total, "episode");
  const change = await changeFor(action, question, subject, row);
  if (!change) return false;
  const body = row
    ? { changes: { [row.id]: change }, seen: seenOf(row, change) }
    : { query, change, count: page.total, digest: page.digest };
  const stays = action === "clear" && row.decided.task ? ". Its corrected task stays" : "";
  const texts = { title: `The ${WORDS[action].noun} ${subject}`, done: `${WORDS[action].done} ${subject}${stays}` };
  remember(page, body, texts, { subject, id: row?.id, text: `${WORDS[action].done} ${subject}` });
  return true;
}

const seenOf = (row, change) => Object.fromEntries(Object.keys(change).map((name) => [name, row.decided[name]]));

/** A change of one episode that needs no question. */
export function submit(page, row, change, noun, verb) {
  const texts = { title: `The ${noun} of ${row.source}`, done: `${verb} ${row.source}` };
  const body = { changes: { [row.id]: change }, seen: seenOf(row, change) };
  remember(page, body, texts, { subject: row.source, id: row.id, text: texts.done });
}

/** A change of its own for each episode, all undone at once. */
export function submitEach(page, changes, seen, title, done) {
  remember(page, { changes, seen }, { title, done }, { subject: "these episodes", text: done });
}

function remember(page, body, texts, step) {
  report("Saving…");
  const field = Object.keys(body.change ?? body.seen)[0];
  const entry = add({ dataset: page.query.dataset, body: { ...body, path: page.path }, field, ...texts });
  history.push({ entry, seen: body.seen, ...step });
  byId("undo").disabled = false;
}

/** For keys that were typed ahead, and meant for an episode that the page has not reached. */
export async function refuse(action, question, message) {
  const text = await question?.ask({ title: "No episode is chosen", note: message });
  if (text === null) return;
  const title = `The ${WORDS[action].noun} an episode${text ? ` (“${text}”)` : ""}`;
  add({ title, error: { message, isFinal: true } });
}

/** Takes back the last change whose episode is still there. Resolves to that episode's id, if it was one. */
export async function undo() {
  let skipped = "";
  await send();
  while (history.length) {
    const { entry, seen, subject, id, text } = history.pop();
    byId("undo").disabled = !history.length;
    if (entry.isDismissed) continue;
    remove(entry);
    const { change, changes: made } = entry.body;
    const asSeen = () => Object.fromEntries(Object.keys(made).map((key) => [key, seen]));
    const changes = entry.answer?.undo ?? (entry.mayBeSaved && made && asSeen());
    if (!changes) {
      report(`${skipped}${entry.title} is taken back.`);
      return id;
    }
    const body = { changes, only_if: change ?? {}, only_if_each: made, path: entry.body.path };
    const title = `The undo of ${entry.title.replace("The", "the")}`;
    const undoing = add({ dataset: entry.dataset, body, title, done: `${skipped}Undone: ${text}` });
    await send();
    const { left, gone } = undoing.answer ?? {};
    if (gone === Object.keys(changes).length) {
      skipped += `Skipped ${subject}: recorded again, or gone. `;
      continue;
    }
    if (left) report(`${skipped}Not undone for ${counted(left, "episode")}: the decision has changed since.`);
    return id;
  }
  report(`${skipped}There is nothing to undo.`);
}
