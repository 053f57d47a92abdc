// Draws the chosen episode's pieces, subtasks and marks under its cameras, and lets the mouse choose and drag their edges.

import { byId, element, line } from "./dom.js";
import { edgesOf, gapsOf, holds, isSameEdge, isSameLane, keptOf, moved, placeFor } from "./labels.js";

const COLOURS = 6;
const DRAG_PIXELS = 3;
/** The page sets these. */
export const listeners = { onMove() {}, onRename() {} };
let view = {};
let drag = null;
let drawn = "";

/** `own` are the subtasks that its source has. */
export function labelsOf({ row, clock, own }, change) {
  const { ranges, subtasks, marks } = { ...row.decided, ...change };
  return { kept: keptOf(ranges, clock), subtasks: subtasks ?? own ?? [], marks };
}

const percent = (frame) => `${(100 * frame) / view.clock.length}%`;
const seconds = (time) => `${time.toFixed(2)} s`;

function block(className, [start, end], text, edge) {
  const [first, last] = [view.clock.frame(start), view.clock.frame(end)];
  if (first === last) return null;
  const node = element("div", `block ${className}`, text && element("span", "", text));
  node.title = `${text ? `${text}: ` : ""}${seconds(start)} to ${seconds(end)}`;
  Object.assign(node.style, { left: percent(first), width: percent(last - first) });
  return Object.assign(node, { edge });
}

function subtaskBlocks(subtasks, className) {
  const colour = (text) => [...text].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 9973, 0) % COLOURS;
  let last;
  return subtasks.map(({ at, text }, place) => {
    last = colour(text) === last ? (last + 1) % COLOURS : colour(text);
    const span = [at, subtasks[place + 1]?.at ?? view.clock.end];
    const edge = className ? undefined : { field: "subtasks", at };
    return text && block(`${className} colour-${last}`, span, text, edge);
  });
}

function lanesOf(labels) {
  const { kept, subtasks, marks } = labels;
  const chosen = drag?.to === undefined ? view.edge : { ...drag.edge, at: drag.to };
  const lane = (title, kind, blocks) => {
    const handles = edgesOf(labels)
      .filter((edge) => isSameLane(edge, kind))
      .map((edge) => {
        const handle = element("div", isSameEdge(edge, chosen) ? "edge chosen" : "edge");
        handle.style.left = percent(view.clock.frame(edge.at));
        return Object.assign(handle, { edge, title: seconds(edge.at) });
      });
    return [title, element("div", `lane ${kind.field}`, ...blocks, ...handles)];
  };
  const name = (place) => (kept.length > 1 ? `piece ${place + 1}` : "kept");
  const pieces = kept.map((span, place) => block("piece", span, name(place)));
  const gaps = gapsOf(kept, view.clock).map((span) => block("away", span, "cut away"));
  const markLane = ([name, spans]) => {
    const blocks = spans.map((span) => block("mark", span, "", { field: "marks", name, at: span[0] }));
    return lane(name, { field: "marks", name }, blocks);
  };
  const isOwn = view.row.decided.subtasks === null && subtasks.length;
  return [
    lane("Cuts", { field: "ranges" }, [...pieces, ...gaps]),
    lane(isOwn ? "Subtasks, as recorded" : "Subtasks", { field: "subtasks" }, subtaskBlocks(subtasks, "")),
    view.proposal &&
      lane("Proposed, not saved", { field: "proposal" }, subtaskBlocks(view.proposal.subtasks, "proposed")),
    ...Object.entries(marks).sort().map(markLane),
    view.markStart !== undefined && lane("New mark", { field: "new" }, [element("div", "block mark proposed")]),
  ].filter(Boolean);
}

/** `view` has the episode's `row` and `clock`, and what is not saved: the chosen `edge`, a `proposal`, a `markStart`. */
export function drawTimeline(next = view) {
  if (next !== view) drag = null;
  view = next;
  for (const star of byId("rating").children) star.classList.toggle("lit", star.value <= view.row?.decided.rating);
  const change = drag?.to !== undefined && moved(labelsOf(view), drag.edge, drag.to, view.clock);
  const labels = view.clock && labelsOf(view, change);
  // What is replaced under the pointer loses its click.
  const signature = JSON.stringify([labels, view.clock, view.edge, view.proposal, view.markStart, view.row?.decided]);
  if (signature === drawn) return;
  drawn = signature;
  byId("proposal").hidden = !view.proposal;
  byId("example").textContent = view.proposal ? `These subtasks are proposed from ${view.proposal.example}.` : "";
  const lanes = labels ? lanesOf(labels) : ["Cuts", "Subtasks"].map((title) => [title, element("div", "lane")]);
  const gaps = () => (labels ? gapsOf(labels.kept, view.clock) : []).map((span) => block("shade", span, ""));
  byId("lane-names").replaceChildren(...lanes.map(([title]) => line("", title)));
  byId("lanes").replaceChildren(...lanes.map(([, lane]) => lane));
  for (const id of ["lane-shades", "plot-shades"]) byId(id).replaceChildren(...gaps().filter(Boolean));
  movePlayhead();
}

export function movePlayhead() {
  const { clock, markStart } = view;
  const frame = view.player?.wanted ?? 0;
  const isAway = clock && !labelsOf(view).kept.some((span) => holds(span, clock.time(frame)));
  byId("cameras").classList.toggle("away", Boolean(isAway));
  byId("toggle").firstChild.textContent = isAway ? "Bring back " : "Cut away ";
  byId("playhead").style.left = clock ? percent(frame) : 0;
  if (markStart === undefined || !clock) return;
  const first = clock.frame(markStart);
  const style = { left: percent(Math.min(first, frame)), width: percent(Math.abs(frame - first) + 1) };
  Object.assign(byId("lanes").querySelector(".new .block").style, style);
}

const track = byId("timeline-track");

function frameAt({ clientX }) {
  const { left, width } = track.getBoundingClientRect();
  return Math.round(((clientX - left) / width) * view.clock.length);
}

track.onpointerdown = (event) => {
  if (!view.player || event.button) return;
  const handle = event.target.closest(".edge");
  view.edge = event.target.closest(".edge, .block")?.edge;
  drag = { edge: handle && !view.row.obstacle ? handle.edge : undefined, from: event.clientX };
  track.setPointerCapture(event.pointerId);
  view.player.seek(handle ? view.clock.frame(handle.edge.at) : frameAt(event));
  drawTimeline();
};
track.onpointermove = (event) => {
  if (!drag || (drag.to === undefined && Math.abs(event.clientX - drag.from) < DRAG_PIXELS)) return;
  if (drag.edge) drag.to = placeFor(labelsOf(view), drag.edge, frameAt(event), view.clock);
  view.player.seek(drag.edge ? view.clock.frame(drag.to) : frameAt(event));
  drawTimeline();
};
track.onpointerup = () => {
  const { edge, to } = drag ?? {};
  drag = null;
  if (to !== undefined) listeners.onMove(view, edge, to);
  drawTimeline();
};
track.onpointercancel = () => {
  drag = null;
  drawTimeline();
};
track.ondblclick = () => view.edge?.field === "subtasks" && listeners.onRename();
