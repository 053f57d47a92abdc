// Turns keys and clicks into changes of what is shown.

import * as browsing from "./browsing.js";
import { decide, questionFor, refuse, undo } from "./deciding.js";
import { byId } from "./dom.js";
import { moveEdge, prepare, rate, stopMarking } from "./labelling.js";
import { accept, acceptAll, propose } from "./proposing.js";
import { isSaving, send } from "./saving.js";
import { listeners as timeline } from "./timeline.js";
import { nextFinding, redrawPlots, step, togglePlaying, listeners as viewer } from "./viewer.js";

const POLL_MILLISECONDS = 3000;
const { query } = browsing;
let queue = Promise.resolve();
let failures = 0;

/** One after another, so that a key acts on the episode that those before it have led to. If one fails, none does. */
function run(work, otherwise) {
  const before = failures;
  queue = queue
    .then(() => (before === failures && browsing.page ? work() : otherwise?.()))
    .catch((error) => {
      failures++;
      browsing.showError(error);
    });
  return queue;
}

function act(action, isForAll) {
  const question = questionFor(action, isForAll);
  const work = async () => {
    if (isForAll && isSaving()) await send();
    if (isForAll) await browsing.catchUp();
    if (!browsing.page.total) return refuse(action, question, "No episode fits the search and the filters.");
    if (action === "accept") return acceptAll(question, browsing.page);
    const row = isForAll ? undefined : browsing.chosen();
    if (!(await decide(action, question, browsing.page, row))) return;
    if (isForAll) await send().then(browsing.catchUp);
    else if (["keep", "drop"].includes(action) && browsing.chosen()?.id === row.id) await browsing.move(1);
  };
  run(work, () => refuse(action, question, "The page could not reach the episode that it was meant for."));
}

const edit = (name) => run(...prepare(name));
const rateChosen = (rating) => run(() => rate(browsing.page, browsing.chosen(), rating));
// The server has to know the subtasks that were set a moment ago.
const proposeChosen = () => run(() => send().then(propose));
timeline.onMove = moveEdge;
timeline.onRename = () => edit("rename");
viewer.onMarkLost = stopMarking;

const undoLast = () => run(async () => browsing.returnTo(await undo()));

function filter(changes) {
  const apply = () => {
    Object.assign(query, changes);
    return browsing.page && browsing.load({ offset: 0 });
  };
  run(apply, apply);
}

const KEYS = {
  arrowdown: () => run(() => browsing.move(1)),
  arrowup: () => run(() => browsing.move(-1)),
  arrowleft: (shift) => run(() => step(shift ? -10 : -1)),
  arrowright: (shift) => run(() => step(shift ? 10 : 1)),
  " ": () => run(togglePlaying),
  f: () => run(nextFinding),
  k: (shift) => act("keep", shift),
  d: (shift) => act("drop", shift),
  t: (shift) => act("task", shift),
  c: () => act("clear", false),
  u: undoLast,
  i: () => edit("start"),
  o: () => edit("end"),
  b: () => edit("split"),
  x: () => edit("toggle"),
  s: () => edit("subtask"),
  m: () => edit("mark"),
  j: () => edit("earlier"),
  l: () => edit("later"),
  h: () => edit("move"),
  delete: () => edit("remove"),
  backspace: () => edit("remove"),
  escape: () => edit("cancel"),
  p: proposeChosen,
  a: (shift) => (shift ? act("accept", true) : run(accept)),
  ...[0, 1, 2, 3, 4, 5].map((rating) => () => rateChosen(rating)),
  "/": () => byId("search").focus(),
};

// A list keeps the focus when it closes, and says nothing. So it has the keys only while open, or if reached by Tab.
let isTabbing = false;
const isOpen = (select) => CSS.supports("selector(:open)") && select.matches(":open");
document.onpointerdown = () => {
  isTabbing = false;
};

document.onkeydown = (event) => {
  const [key, { target }] = [event.key.toLowerCase(), event];
  if (key === "tab" || key === "escape") isTabbing = key === "tab";
  // Held down, it would confirm one question after another.
  if (key === "enter" && event.repeat) event.preventDefault();
  if (byId("question").open || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target === byId("search")) {
    if (!["enter", "escape", "arrowdown"].includes(key)) return;
    event.preventDefault();
    return target.blur();
  }
  const isList = target.matches("select");
  if (!Object.hasOwn(KEYS, key) || target.matches("option") || (isList && (isTabbing || isOpen(target)))) return;
  event.preventDefault();
  if (isList) target.blur();
  // A key that is held down steps on, but decides only once.
  if (!event.repeat || key.startsWith("arrow")) KEYS[key](event.shiftKey);
};
document.onkeyup = (event) => {
  if (event.key === "Escape" && event.target.matches("select")) event.target.blur();
  // Otherwise the space bar would also press the button that has the focus.
  if (event.key === " " && !byId("question").open) event.preventDefault();
};
document.onchange = (event) => event.target.matches("select") && event.target.blur();

function onAnyClick(event) {
  // The second click of a double click would meet the next episode, or whatever lay under the dialog.
  if (
    event.detail > 1 &&
    event.target.closest("[data-one], [data-all], #tools, #undo, #unsaved, #rows, dialog button")
  ) {
    event.preventDefault();
    event.stopPropagation();
  }
  // Otherwise Enter would press the button again.
  if (event.detail && !byId("question").open) event.target.closest("button")?.blur();
}
document.addEventListener("click", onAnyClick, { capture: true });

let typing;
let searched = query.search;
function search() {
  clearTimeout(typing);
  if (byId("search").value === searched) return;
  searched = byId("search").value;
  filter({ search: searched });
}
byId("search").value = searched;
byId("search").onblur = search;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, 150);
};
for (const name of ["show", "kind", "rated"]) byId(name).onchange = () => filter({ [name]: byId(name).value });
byId("dataset").onchange = () => location.assign(`?${new URLSearchParams({ dataset: byId("dataset").value })}`);
byId("rows").onclick = ({ target }) => {
  const id = target.closest("tr")?.dataset.id;
  if (id) run(() => browsing.choose(id));
};
byId("earlier").onclick = () => run(() => browsing.turn(-1));
byId("later").onclick = () => run(() => browsing.turn(1));
byId("undo").onclick = undoLast;
byId("propose").onclick = proposeChosen;
byId("accept").onclick = () => run(accept);
for (const star of byId("rating").children) {
  star.onclick = () => rateChosen(Number(star.value) === browsing.chosen().decided.rating ? 0 : Number(star.value));
}
for (const button of document.querySelectorAll("[data-edit]")) button.onclick = () => edit(button.dataset.edit);
for (const button of document.querySelectorAll("[data-sort]")) {
  const { sort } = button.dataset;
  button.onclick = () => filter({ sort, reverse: String(sort === query.sort && query.reverse !== "true") });
}
for (const button of document.querySelectorAll("[data-one], [data-all]")) {
  button.onclick = () => act(button.dataset.one ?? button.dataset.all, "all" in button.dataset);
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

async function poll() {
  if (!browsing.page) {
    queue = queue.then(browsing.start).catch(browsing.showError);
    return queue;
  }
  // `refresh` reports what is wrong.
  if (!document.hidden) await Promise.allSettled([browsing.refresh(), browsing.listDatasets()]);
}

for (;;) {
  send();
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
