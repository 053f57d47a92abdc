// The episode that is chosen: what is known of it, its player, its timeline and its plots.

import { get, request } from "./api.js";
import { attributesOf, banner, button, byId, counted, element, report } from "./dom.js";
import { Clock } from "./labels.js";
import { clearPlayer, Player } from "./player.js";
import { clearPlots, Plots } from "./plots.js";
import { drawTimeline, movePlayhead } from "./timeline.js";

/** The page sets this. */
export const listeners = { onMarkLost() {} };
let current = {};

function facts(row, fps) {
  const cut = (frames, where) =>
    frames > 0 && `${counted(frames, "frame")} (${(frames / fps).toFixed(1)} s) from its ${where}`;
  const cuts = [cut(row.trimmed[0], "start"), cut(row.trimmed[1], "end")].filter(Boolean);
  const { decision, reason, task } = row.decided;
  const absence = row.is_unwanted
    ? "Not in the dataset, since the setting “where” asks for another rating"
    : "Not in the dataset. Keep it and build again to get it back";
  return [
    row.index === null
      ? absence
      : `${row.indices.length > 1 ? "Indices" : "Index"} ${row.indices.join(", ")} in the dataset`,
    cuts.length > 0 && `Trim cut ${cuts.join(" and ")}`,
    decision && `${decision === "keep" ? "Kept" : "Dropped"}${reason && `: ${reason}`}`,
    row.isUnsaved && "Not saved yet",
    task && task !== row.task && `The dataset still says “${row.task}”`,
    row.is_archived && "Its recording is archived",
    attributesOf(row),
  ]
    .filter(Boolean)
    .join(" · ");
}

/** The same episode of the same version goes on playing. */
export function showEpisode(row, page) {
  byId("viewer").hidden = !row;
  const episode = row && { dataset: page.query.dataset, version: page.version, id: row.id };
  const isNew = JSON.stringify(episode) !== JSON.stringify(current.episode);
  const isRebuilt = row && row.id === current.row?.id && episode.dataset === current.episode.dataset;
  if (isNew) replaceView(isRebuilt ? { ...workInProgress(), episode } : { episode, next: 0 });
  if (!row) return;
  Object.assign(current, { row, page });
  drawTimeline(current);
  showOwnSubtasks(current);
  const texts = { source: row.source, task: row.decided.task || row.task, facts: facts(row, page.fps) };
  // The user may have selected one, to copy it.
  for (const [id, text] of Object.entries(texts)) if (byId(id).textContent !== text) byId(id).textContent = text;
  for (const button of document.querySelectorAll("[data-one], #tools button")) button.disabled = Boolean(row.obstacle);
  if (!isNew) return;
  const items = row.findings.map((finding) => button(finding.message, () => goTo(finding)));
  byId("findings").replaceChildren(...items.map((item) => element("li", "", item)));
  absent("");
  current.opened = open(current);
}

/** What stays when the same episode is loaded again, as after a build, which in a lab may come at any moment. */
function workInProgress() {
  const { episode, next, row, page, edge, proposal, markStart, player, clock } = current;
  return {
    episode,
    next,
    row,
    page,
    edge,
    proposal,
    markStart,
    time: player ? clock.time(player.wanted) : current.time,
  };
}

/** Nothing of the episode before stays, however long the next one takes. */
function replaceView(view) {
  if (current.markStart !== view.markStart) listeners.onMarkLost();
  current.controller?.abort();
  current.player?.close();
  if (current.plots) current.plots.isClosed = true;
  byId("lacking").hidden = true;
  clearPlayer();
  clearPlots();
  current = { ...view, controller: new AbortController() };
}

/** If the chosen episode could not be shown, tries again at the same frame. */
export function retryEpisode() {
  if (!current.hasFailed) return;
  replaceView(workInProgress());
  current.opened = open(current);
}

function absent(text) {
  banner("absent", text);
  byId("playback").hidden = Boolean(text);
}

async function open(view) {
  const { episode } = view;
  const { signal } = view.controller;
  const onError = (error) => {
    if (view !== current) return;
    absent(error.message);
    view.hasFailed = !error.isFinal;
  };
  try {
    const numbers = request("numbers", episode, "arrayBuffer", { signal });
    const [{ plots, ...shown }, buffer] = await Promise.all([get("episode", episode, { signal }), numbers]);
    if (view !== current) return;
    view.plots = new Plots(plots, new Float64Array(buffer), shown.length);
    const onFrame = (number) => {
      absent("");
      view.plots.moveTo(number);
      movePlayhead();
    };
    view.player = new Player({ ...shown, episode, onError, onFrame });
    view.clock = new Clock(shown);
    byId("lacking").hidden = !shown.lacks_cuts;
    view.player
      .show(view.clock.frame(view.time ?? 0))
      .then(() => view.plots.draw())
      .catch(onError);
    drawTimeline(view);
    showOwnSubtasks(view);
  } catch (error) {
    onError(error);
  }
}

/** Resolves to the view, once it has the subtasks of the episode's source, unless a decision replaces those. */
export async function withOwnSubtasks(view) {
  if (view.row.decided.subtasks !== null) return view;
  view.ownRequest ??= get("subtasks", view.episode, { signal: view.controller.signal });
  try {
    view.own = await view.ownRequest;
  } catch (error) {
    view.ownRequest = undefined;
    throw error;
  }
  return view;
}

function showOwnSubtasks(view) {
  if (!view.clock || view.own) return;
  withOwnSubtasks(view).then(
    () => drawTimeline(),
    (error) => view === current && error.isRefusal && report(error.message),
  );
}

/** The chosen episode, once it has loaded. It has no `player` if it could not. */
export async function chosenView() {
  for (;;) {
    const view = current;
    await view.opened;
    if (view === current) return view;
  }
}

/** A key that is pressed while the episode loads acts when it is there. */
function whenOpen(work) {
  const view = current;
  view.opened?.then(() => view === current && view.player && work(view));
}

function goTo(finding) {
  whenOpen(({ player, plots, clock }) => {
    if (finding.seconds !== null) player.seek(clock.frame(finding.seconds));
    plots.mark(finding);
  });
}

export function nextFinding() {
  const findings = current.row?.findings ?? [];
  if (findings.length) goTo(findings[current.next++ % findings.length]);
}

export const step = (frames) => whenOpen(({ player }) => player.seek(player.wanted + frames));
export const togglePlaying = () => whenOpen(({ player }) => player.toggle());
export const redrawPlots = () => current.plots?.draw();

function scrub(event) {
  if (!event.buttons || !current.player) return;
  const { left, width } = byId("track").getBoundingClientRect();
  byId("track").setPointerCapture(event.pointerId);
  current.player.seek(Math.round(((event.clientX - left) / width) * current.player.length));
}

byId("track").onpointerdown = scrub;
byId("track").onpointermove = scrub;
byId("scrubber").oninput = (event) => current.player?.seek(Number(event.target.value));
byId("play").onclick = togglePlaying;
window.onresize = redrawPlots;
