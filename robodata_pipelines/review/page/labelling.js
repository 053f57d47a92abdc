// Turns what is asked for at the player's frame into a decision: a cut, a subtask, a mark or a rating.

import { submit } from "./deciding.js";
import { report } from "./dom.js";
import * as labels from "./labels.js";
import { Question } from "./question.js";
import { drawTimeline, labelsOf } from "./timeline.js";
import { chosenView, withOwnSubtasks } from "./viewer.js";

const NOUNS = { ranges: "cut", subtasks: "subtask", marks: "mark", rating: "rating" };
const MARK_NAME = /^[\p{L}\p{N}_]{1,64}$/u;

function save(view, change, done) {
  const [[field, value]] = Object.entries(change);
  const isSame = JSON.stringify(value) === JSON.stringify(view.row.decided[field]);
  if (view.row.obstacle || isSame) return report(view.row.obstacle || "That changes nothing.");
  if (view.row.is_archived && field === "ranges") {
    return report("Its recording is archived, so it cannot be cut. Restore the recording and build first.");
  }
  if (view.row.is_archived && field === "marks") {
    // It would keep a mark that is merely left out.
    change.marks = { ...Object.fromEntries(Object.keys(view.row.decided.marks).map((name) => [name, []])), ...value };
  }
  submit(view.page, view.row, change, NOUNS[field], done);
}

const time = ({ clock, player }, later = 0) => clock.time(player.wanted + later);
const keep = (view, kept, done) => save(view, { ranges: labels.asRanges(kept, view.clock) }, done);
const keptIn = (view) => labelsOf(view).kept;

function toggle(view) {
  const holdsFrame = (span) => labels.holds(span, time(view));
  const [kept, gap] = [keptIn(view), labels.gapsOf(keptIn(view), view.clock).find(holdsFrame)];
  if (gap) return keep(view, labels.withSpan(kept, gap), "Brought back a part of");
  if (kept.length === 1) return report("That would leave nothing. Split the episode first, or drop it.");
  const others = kept.filter((span) => !holdsFrame(span));
  keep(view, others, "Cut a piece from");
}

/** Goes to the next edge in this direction. Those at one frame take turns. */
function chooseEdge(view, by) {
  const edges = labels.edgesOf(labelsOf(view));
  const frameOf = (edge) => Math.min(view.clock.frame(edge.at), view.clock.length - 1);
  if (by < 0) edges.reverse();
  const place = edges.findIndex((edge) => labels.isSameEdge(edge, view.edge) && frameOf(edge) === view.player.wanted);
  const next = place < 0 ? edges.find((edge) => by * (frameOf(edge) - view.player.wanted) >= 0) : edges[place + 1];
  if (!next) return;
  view.edge = next;
  view.player.seek(frameOf(next));
}

function withChosenEdge(view, work) {
  const edge = labels.edgesOf(labelsOf(view)).find((each) => labels.isSameEdge(each, view.edge));
  return edge ? work(edge) : report("First choose an edge in the timeline: click it, or press J or L.");
}

export function moveEdge(view, edge, to) {
  if (to === edge.at) return;
  view.edge = { ...edge, at: to };
  save(view, labels.moved(labelsOf(view), edge, to, view.clock), `Moved a ${NOUNS[edge.field]} of`);
}

async function subtask(view, question, at) {
  view.player.pause();
  const { clock } = view;
  const { subtasks } = labelsOf(await withOwnSubtasks(view));
  const value = subtasks.findLast((other) => clock.frame(other.at) === clock.frame(at))?.text;
  const title = `The subtask from ${at.toFixed(2)} s`;
  const note = "It lasts until the next one. An empty text ends the last.";
  const texts = [...subtasks.map(({ text }) => text), ...view.page.subtask_texts];
  const text = await question.ask({ title, note, value, suggestions: texts.filter(Boolean) });
  if (text === null) return;
  save(view, { subtasks: labels.withSubtask(subtasks, { at, text: text.trim() }, clock) }, "Set a subtask of");
}

async function mark(view, question) {
  const frames = [view.clock.frame(view.markStart ?? time(view)), view.player.wanted];
  const span = [view.clock.time(Math.min(...frames)), view.clock.time(Math.max(...frames) + 1)];
  view.player.pause();
  const suggestions = [...Object.keys(view.row.decided.marks), ...view.page.mark_names, "intervention"];
  const title = `Mark ${span[0].toFixed(2)} s to ${span[1].toFixed(2)} s as`;
  const note = "The dataset gets a flag of this name, which is true in these frames.";
  const text = await question.ask({ title, note, value: suggestions[0], suggestions });
  const [name, { marks }] = [labels.markName(text ?? ""), view.row.decided];
  if (text !== null && !MARK_NAME.test(name)) {
    isMarking = true;
    return report("A mark's name takes 1 to 64 letters, digits, spaces, _ and -. Press M to try again.");
  }
  (await chosenView()).markStart = undefined;
  if (text === null) return report("");
  const spans = labels.withSpan(labels.spansOf(marks, name), span);
  save(view, { marks: labels.withMark(marks, name, spans) }, "Marked a range of");
}

const EDITS = {
  start: (view) => keep(view, labels.withStart(keptIn(view), time(view), view.clock), "Set a start of"),
  end: (view) => keep(view, labels.withEnd(keptIn(view), time(view, 1)), "Set an end of"),
  split: (view) => keep(view, labels.withSplit(keptIn(view), time(view)), "Split"),
  toggle,
  subtask: (view, question) => subtask(view, question, time(view)),
  rename: (view, question) => subtask(view, question, view.edge.at),
  mark(view, question) {
    if (question) return mark(view, question);
    view.markStart = time(view);
    report("Go to the mark's last frame, and press M again.");
  },
  earlier: (view) => chooseEdge(view, -1),
  later: (view) => chooseEdge(view, 1),
  move: (view) =>
    withChosenEdge(view, (edge) =>
      moveEdge(view, edge, labels.placeFor(labelsOf(view), edge, view.player.wanted, view.clock)),
    ),
  remove: (view) =>
    withChosenEdge(view, (edge) =>
      save(view, labels.without(labelsOf(view), edge, view.clock), `Deleted a ${NOUNS[edge.field]} of`),
    ),
  cancel(view) {
    if (view.markStart !== undefined) report("");
    Object.assign(view, { edge: undefined, proposal: undefined, markStart: undefined });
  },
};

/** Known at the key press, since the dialog has to open then, and the work may have to wait. */
let isMarking = false;
export function stopMarking() {
  isMarking = false;
}

/** Opens the edit's dialog, if it has one, and returns the work that is left. */
export function prepare(name) {
  const asksForMark = name === "mark" && isMarking;
  if (name === "mark" || name === "cancel") isMarking = name === "mark" && !isMarking;
  const title = asksForMark ? "Mark…" : ["subtask", "rename"].includes(name) && "The subtask…";
  const question = title ? new Question(title, "Save", true) : undefined;
  const abandon = async (note) => {
    const text = await question?.ask({ title: "This cannot be saved", note });
    if (name !== "cancel") report(text ? `“${text}” was not saved. ${note}` : note);
  };
  const work = async () => {
    const view = await chosenView();
    if (!view.player) return abandon("No episode is shown.");
    try {
      await EDITS[name](view, question);
    } catch (error) {
      await abandon(error.message);
    }
    drawTimeline();
  };
  return [work, () => abandon("The page could not reach the episode that it was meant for.")];
}

export function rate(page, row, rating) {
  if (row) save({ page, row }, { rating }, rating ? `Gave ${rating} of 5 to` : "Cleared the rating of");
}
