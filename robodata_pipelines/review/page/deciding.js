// Asks for what a decision needs, saves it, and can take it back.

import { post } from "./api.js";
import { ask, byId, counted } from "./dom.js";

const DONE = { keep: "Kept", drop: "Dropped", task: "Changed the task of", clear: "Cleared the decision on" };
const history = [];
let lastReason = "";

/** The fields to change, or null if the user backs out. `row` is absent for all that the filter shows. */
async function changeFor(action, subject, row) {
  if (action === "clear") return { decision: "", reason: "", task: "" };
  if (action === "keep") {
    const note = "That also brings back those that are dropped.";
    const question = { title: `Keep ${subject}?`, note, action: "Keep" };
    return row || (await ask(question)) !== null ? { decision: "keep", reason: "" } : null;
  }
  if (action === "task") {
    const value = row ? row.decided.task || row.task : "";
    const note = "Leave it empty for the task that was recorded.";
    const task = await ask({ title: `The task of ${subject}`, note, value, action: "Save" });
    return task === null ? null : { task };
  }
  const warning = row?.is_archived
    ? "Its recording is archived: after the next build, it can come back only if you restore that. "
    : "";
  const value = row?.decided.reason || lastReason;
  const note = `${warning}Why? No recording is deleted.`;
  const reason = await ask({ title: `Drop ${subject}`, note, value, action: "Drop" });
  lastReason = reason ?? lastReason;
  return reason === null ? null : { decision: "drop", reason };
}

/** Resolves to whether something was saved. */
export async function decide(action, { dataset, ...query }, total, row) {
  const subject = row ? row.source : counted(total, "episode");
  const change = await changeFor(action, subject, row);
  if (!change) return false;
  const body = row ? { changes: { [row.id]: change } } : { query, change, count: total };
  const { undo } = await post("decide", { dataset }, body);
  history.push({ dataset, undo, change, source: row?.source, text: `${DONE[action]} ${subject}` });
  report(`${history.at(-1).text}.`);
  return true;
}

/** Resolves to the source that it was about, if that was one. */
export async function undo() {
  const last = history.pop();
  if (!last) return "";
  try {
    const { left } = await post("decide", { dataset: last.dataset }, { changes: last.undo, only_if: last.change });
    const refusal = `Not undone for ${counted(left, "episode")}: the decision has changed since.`;
    report(left ? refusal : `Undone: ${last.text}.`);
  } catch (error) {
    history.push(last);
    throw error;
  }
  return last.source ?? "";
}

function report(text) {
  byId("status").textContent = text;
  byId("undo").disabled = !history.length;
}
