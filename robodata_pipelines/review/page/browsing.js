// Holds what is shown: the filters, one page of the table, and the episode that is chosen in it.

import { get } from "./api.js";
import { banner, byId, report, setOptions } from "./dom.js";
import { listeners, withUnsaved } from "./saving.js";
import { drawTable, markRow } from "./table.js";
import { retryEpisode, showEpisode } from "./viewer.js";

const PATIENCE_MILLISECONDS = 3000;
const DEFAULTS = { dataset: "", search: "", show: "all", kind: "", rated: "", sort: "worst", reverse: "false" };
const link = new URLSearchParams(location.search);
/** What the user has asked for. `page.query` is what the table shows. */
export const query = Object.fromEntries(
  Object.entries(DEFAULTS).map(([name, usual]) => [name, link.get(name) ?? usual]),
);
/** As the server has it. */
export let page = null;
let place = 0;
/** Counts what outdates an answer that is on its way. */
let changes = 0;
let isOutdated = false;
let refreshing = null;
let drawn = "";

const rows = () => page.rows.map((row) => withUnsaved(row, page.query.dataset));
export const chosen = () => (page ? rows()[place] : undefined);
const here = () => ({ id: chosen()?.id ?? "", source: chosen()?.source ?? "", offset: page.offset + place });

function draw(scrolls = false) {
  const shown = { ...page, rows: rows() };
  if (JSON.stringify(shown) !== drawn) drawTable(shown);
  drawn = JSON.stringify(shown);
  markRow(place, scrolls);
  showEpisode(chosen(), page);
  const given = Object.entries(query).filter(([name, value]) => value !== DEFAULTS[name]);
  const address = `?${new URLSearchParams([...given, ["source", chosen()?.source ?? ""]])}`;
  if (address !== location.search) history.replaceState(null, "", address);
}

export function choose(id) {
  const number = page.rows.findIndex((row) => row.id === id);
  if (number < 0) return load({ id, offset: page.offset + place });
  place = number;
  draw(true);
}

async function fetchPage(wanted) {
  const asked = { ...query };
  const timer = setTimeout(() => page && banner("error", "The server is slow to answer."), PATIENCE_MILLISECONDS);
  try {
    const next = await get("episodes", { ...asked, ...wanted });
    banner("error");
    return { ...next, query: asked };
  } finally {
    clearTimeout(timer);
  }
}

function show(next, { id, source, offset }, scrolls) {
  const places = [next.rows.findIndex((row) => row.id === id), next.rows.findIndex((row) => row.source === source)];
  page = next;
  place = places.find((number) => number >= 0) ?? Math.max(0, Math.min(offset - page.offset, page.rows.length - 1));
  isOutdated = false;
  draw(scrolls);
}

/** Chooses the episode `id` or `source` if the filter shows it, and else the one at `offset`. */
export async function load(wanted) {
  let next;
  let before;
  do {
    before = changes;
    next = await fetchPage(wanted);
  } while (before !== changes);
  changes++;
  show(next, wanted, true);
}

export async function move(by) {
  const id = page.rows[place + by]?.id ?? (by > 0 ? page.after : page.before);
  if (page.rows[place + by]) choose(id);
  else if (id) await load({ id, offset: page.offset + place + by });
}

export const turn = (by) => load({ offset: Math.max(0, page.offset + by * page.page_rows) });
export const returnTo = (id) => load(id ? { id, offset: page.offset + place } : here());

/** Follows the server, while the user goes on. The chosen episode stays chosen if it is still listed. */
export function refresh() {
  refreshing ??= refreshNow()
    .catch(showError)
    .finally(() => {
      refreshing = null;
    });
  return refreshing;
}

async function refreshNow() {
  for (;;) {
    const [before, wanted] = [changes, here()];
    const next = await fetchPage(wanted);
    const now = here();
    const isListed = next.rows.some((row) => row.source === now.source);
    if (before !== changes || (!isListed && now.id !== wanted.id)) continue;
    if (now.source && !isListed && !isOutdated) report(`${now.source} is no longer listed, so another is chosen.`);
    show(next, now, false);
    return retryEpisode();
  }
}

/** Resolves when the table holds what this tab has saved. */
export const catchUp = () => isOutdated && refresh();

export function showError(error) {
  banner("error", error.message);
  if (!page) banner("empty", "Nothing can be shown yet.");
  // So that thumbnails that failed are asked for again.
  if (!error.isRefusal) drawn = "";
}

export async function listDatasets() {
  const names = await get("datasets", {});
  query.dataset ||= names[0] ?? "";
  const options = names.map((name) => [name, name]);
  setOptions(byId("dataset"), options, query.dataset);
}

export async function start() {
  await listDatasets();
  banner("error");
  if (!query.dataset) return banner("empty", "No dataset is built yet. The first one appears here by itself.");
  document.title = `Review of ${query.dataset}`;
  const source = link.get("source") ?? "";
  await load({ source, offset: 0 });
  if (source && chosen()?.source !== source) report(`${source} is not listed.`);
}

listeners.onChange = () => page && draw();
listeners.onSaved = ({ dataset, body }) => {
  changes++;
  if (!page || dataset !== query.dataset) return;
  for (const row of page.rows) Object.assign(row.decided, body.changes?.[row.id]);
  isOutdated = true;
  refresh();
};
