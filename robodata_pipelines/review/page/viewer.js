// The episode that is chosen: what is known of it, its player and its plots.

import { get, request } from "./api.js";
import { attributesOf, banner, byId, counted, element } from "./dom.js";
import { Player } from "./player.js";
import { Plots } from "./plots.js";

let current = {};

function facts(row, fps) {
  const cut = (frames, where) =>
    frames > 0 && `${counted(frames, "frame")} (${(frames / fps).toFixed(1)} s) from its ${where}`;
  const cuts = [cut(row.trimmed[0], "start"), cut(row.trimmed[1], "end")].filter(Boolean);
  const { decision, reason, task } = row.decided;
  return [
    row.index !== null && `Index ${row.index} in the dataset`,
    cuts.length > 0 && `Trim cut ${cuts.join(" and ")}`,
    decision && `${decision === "keep" ? "Kept" : "Dropped"}${reason && `: ${reason}`}`,
    task && task !== row.task && `The dataset still says “${row.task}”`,
    row.is_archived && "Its recording is archived",
    attributesOf(row),
  ]
    .filter(Boolean)
    .join(" · ");
}

/** The same episode of the same version goes on playing. */
export function showEpisode(row, page, dataset) {
  byId("viewer").hidden = !row;
  const key = row && `${dataset} ${page.version} ${row.id}`;
  const isNew = key !== current.key;
  if (isNew) {
    current.player?.close();
    if (current.plots) current.plots.isClosed = true;
    current = { key, next: 0 };
  }
  if (!row) return;
  current.row = row;
  byId("source").textContent = row.source;
  byId("task").textContent = row.decided.task || row.task;
  byId("facts").textContent = facts(row, page.fps);
  for (const button of document.querySelectorAll("[data-one]")) button.disabled = Boolean(row.obstacle);
  if (!isNew) return;
  const item = (finding) =>
    element("li", "", Object.assign(element("button", "", finding.message), { onclick: () => goTo(finding) }));
  byId("findings").replaceChildren(...row.findings.map(item));
  if (row.index === null) absent("A build has left this episode out. Keep it and build again, and it is back.");
  else open(current, { dataset, version: page.version, id: row.id }, page.fps);
}

function absent(text) {
  banner("absent", text);
  byId("playback").hidden = Boolean(text);
}

async function open(view, episode, fps) {
  const onError = (error) => {
    if (view !== current) return;
    absent(error.message);
    // So that choosing it again tries again.
    view.key = "";
  };
  byId("playback").classList.add("waiting");
  try {
    const numbers = request("numbers", episode).then((response) => response.arrayBuffer());
    const [{ cameras, strip, plots }, buffer] = await Promise.all([get("episode", episode), numbers]);
    if (view !== current) return;
    const { length } = view.row;
    absent("");
    view.plots = new Plots(plots, new Float64Array(buffer), length);
    const onFrame = (frame) => view.plots.moveTo(frame);
    view.player = new Player({ episode, length, fps, cameras, strip, onError, onFrame });
    await view.player.show(0);
    await view.plots.draw();
  } catch (error) {
    onError(error);
  }
}

function goTo(finding) {
  if (finding.frame !== null) current.player?.seek(finding.frame);
  current.plots?.mark(finding);
}

export function nextFinding() {
  const findings = current.row?.findings ?? [];
  if (findings.length) goTo(findings[current.next++ % findings.length]);
}

export const step = (frames) => current.player?.seek(current.player.wanted + frames);
export const togglePlaying = () => current.player?.toggle();
export const redrawPlots = () => current.plots?.draw();

function scrub(event) {
  if (!event.buttons || !current.player) return;
  const { left, width } = byId("track").getBoundingClientRect();
  byId("track").setPointerCapture(event.pointerId);
  current.player.seek(Math.round(((event.clientX - left) / width) * (current.player.length - 1)));
}

byId("track").onpointerdown = scrub;
byId("track").onpointermove = scrub;
byId("scrubber").oninput = (event) => current.player?.seek(Number(event.target.value));
byId("play").onclick = togglePlaying;
window.onresize = redrawPlots;
