// Holds what is shown, and turns keys and clicks into changes of it.

import { get } from "./api.js";
import { decide, undo } from "./deciding.js";
import { banner, byId, setOptions } from "./dom.js";
import { drawTable, markRow } from "./table.js";
import { nextFinding, redrawPlots, showEpisode, step, togglePlaying } from "./viewer.js";

const POLL_MILLISECONDS = 3000;
const link = new URLSearchParams(location.search);
const query = { dataset: link.get("dataset") ?? "", search: "", show: "all", kind: "", sort: "worst", reverse: false };
let page = null;
let place = 0;
let queue = Promise.resolve();
let errorIsFromPoll = false;
let isAboutToAsk = false;

/** One after another, so that a key always acts on the episode that the keys before it have led to. */
function run(work, isPoll = false) {
  queue = queue.then(work).then(
    () => (!isPoll || errorIsFromPoll) && banner("error"),
    (error) => {
      errorIsFromPoll = isPoll || !page;
      banner("error", error.message);
      if (!page) banner("empty", "Nothing can be shown yet.");
    },
  );
  return queue;
}

function choose(number, scrolls = true) {
  place = Math.max(0, Math.min(number, page.rows.length - 1));
  const row = page.rows[place];
  markRow(place, scrolls);
  showEpisode(row, page, query.dataset);
  history.replaceState(null, "", `?${new URLSearchParams({ dataset: query.dataset, source: row?.source ?? "" })}`);
}

/** Chooses the episode `source` if the filter shows it, and else the one at `position`. */
async function load(position, source = "", isPoll = false) {
  const next = await get("episodes", { ...query, offset: Math.max(0, position), source });
  if (isPoll && next.revision === page?.revision) return;
  if (isPoll && source && !next.rows.some((row) => row.source === source)) {
    byId("status").textContent = `${source} is no longer listed, so another episode is chosen.`;
  }
  page = next;
  drawTable(page, query, (number) => run(() => choose(number)));
  const index = page.rows.findIndex((row) => row.source === source);
  choose(index < 0 ? position - page.offset : index, !isPoll);
}

const reload = (isPoll) => load(page.offset + place, page.rows[place]?.source, isPoll);
const move = (by) => (page.rows[place + by] ? choose(place + by) : load(page.offset + place + by));

async function start() {
  const names = await get("datasets", {});
  query.dataset ||= names[0] ?? "";
  const options = names.map((name) => [name, name]);
  setOptions(byId("dataset"), options, query.dataset);
  if (!query.dataset) return banner("empty", "No dataset is built yet. The first one appears here by itself.");
  document.title = `Review of ${query.dataset}`;
  if (page) return reload(true);
  const source = link.get("source") ?? "";
  await load(0, source);
  if (source && page.rows[place]?.source !== source) byId("status").textContent = `${source} is not in this dataset.`;
}

async function act(action, isForAll) {
  const row = isForAll ? undefined : page.rows[place];
  if (!page.total || !(await decide(action, query, page.total, row))) return;
  const next = row && ["keep", "drop"].includes(action) && page.rows[place + 1];
  await (next ? load(page.offset + place, next.source) : reload());
  if (row && !next && ["keep", "drop"].includes(action) && page.rows[place]?.id === row.id) await move(1);
}

async function undoLast() {
  const source = await undo();
  await (source ? load(page.offset + place, source) : reload());
}

function filter(changes) {
  run(() => {
    Object.assign(query, changes);
    return load(0);
  });
}

/** The dialog may have to wait its turn. What is typed until then is meant for it, and must not count as keys. */
function askSoon(action, isForAll) {
  isAboutToAsk = true;
  run(() => {
    isAboutToAsk = false;
    return act(action, isForAll);
  });
}

const KEYS = {
  arrowdown: () => run(() => move(1)),
  arrowup: () => run(() => move(-1)),
  arrowleft: (shift) => step(shift ? -10 : -1),
  arrowright: (shift) => step(shift ? 10 : 1),
  " ": togglePlaying,
  f: nextFinding,
  k: (shift) => run(() => act("keep", shift)),
  d: (shift) => askSoon("drop", shift),
  t: (shift) => askSoon("task", shift),
  c: () => run(() => act("clear")),
  u: () => run(undoLast),
  "/": () => byId("search").focus(),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.target === byId("search") && ["enter", "escape", "arrowdown"].includes(key)) return event.target.blur();
  const isTyping = isAboutToAsk || byId("question").open || event.target.matches("#search, select");
  if (!page || isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, key)) return;
  event.preventDefault();
  // A key that is held down steps on, but decides only once.
  if (!event.repeat || key.startsWith("arrow")) KEYS[key](event.shiftKey);
};
// Otherwise the space bar would press the button that was clicked last, and a list would keep the arrow keys.
document.onkeyup = (event) => event.key === " " && !byId("question").open && event.preventDefault();
document.onchange = (event) => event.target.matches("select") && event.target.blur();

let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => filter({ search: byId("search").value }), 150);
};
for (const name of ["show", "kind"]) byId(name).onchange = () => filter({ [name]: byId(name).value });
byId("dataset").onchange = () => location.assign(`?${new URLSearchParams({ dataset: byId("dataset").value })}`);
byId("earlier").onclick = () => run(() => load(page.offset - page.page_rows));
byId("later").onclick = () => run(() => load(page.offset + page.page_rows));
byId("undo").onclick = () => run(undoLast);
for (const button of document.querySelectorAll("[data-sort]")) {
  button.onclick = () =>
    filter({ sort: button.dataset.sort, reverse: button.dataset.sort === query.sort && !query.reverse });
}
for (const button of document.querySelectorAll("[data-one], [data-all]")) {
  button.onclick = () => page && run(() => act(button.dataset.one ?? button.dataset.all, "all" in button.dataset));
}

const dark = matchMedia("(prefers-color-scheme: dark)");
const { style } = document.documentElement;
style.colorScheme = localStorage.theme ?? "";
dark.onchange = redrawPlots;
byId("theme").onclick = () => {
  const isDark = style.colorScheme ? style.colorScheme === "dark" : dark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  localStorage.theme = style.colorScheme;
  redrawPlots();
};

for (;;) {
  if (!document.hidden || !page) await run(start, true);
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
