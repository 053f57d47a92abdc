// Draws one page of the table, and what is said around it.

import { address } from "./api.js";
import { attributesOf, banner, byId, counted, element, inWords, line, setOptions } from "./dom.js";

const SHOWN = {
  all: "All",
  findings: "With findings",
  undecided: "Undecided",
  kept: "Kept",
  dropped: "Dropped",
  unlabelled: "Subtasks not set",
  pending: "Not built yet",
};
const RATINGS = [
  ["", "Any rating"],
  ["0-0", "Not rated"],
  ["5-5", "5 stars"],
  ["4-5", "4 or more"],
  ["3-5", "3 or more"],
  ["1-3", "3 or fewer"],
  ["1-2", "2 or fewer"],
  ["1-1", "1 star"],
];

export function drawTable(page) {
  const { query, counts, rows, total, offset } = page;
  const withCount = (text, count) => `${text} (${count.toLocaleString("en")})`;
  const filters = Object.entries(SHOWN).map(([key, text]) => [key, withCount(text, counts[key])]);
  setOptions(byId("show"), filters, query.show);
  const kinds = Object.entries({ ...(query.kind && { [query.kind]: 0 }), ...page.kinds }).map(([kind, count]) => [
    kind,
    withCount(inWords(kind), count),
  ]);
  setOptions(byId("kind"), [["", "Any finding"], ...kinds], query.kind);
  setOptions(byId("rated"), RATINGS, query.rated);
  for (const button of document.querySelectorAll("[data-sort]")) {
    const isDown = (query.reverse === "true") !== ["worst", "rating"].includes(query.sort);
    button.dataset.order = button.dataset.sort !== query.sort ? "" : isDown ? "down" : "up";
  }
  byId("rows").replaceChildren(...rows.map((row) => tableRow(row, page)));
  banner("empty", !total && "No episode fits. Clear the search, or show all.");
  byId("range").textContent = total ? `${offset + 1}–${offset + rows.length} of ${total.toLocaleString("en")}` : "";
  byId("earlier").disabled = !offset;
  byId("later").disabled = offset + rows.length >= total;
  for (const button of document.querySelectorAll("[data-all]")) button.disabled = !total || !page.files.length;
  drawSummary(page);
}

function drawSummary({ counts, general, files, obstacles, unmatched, how_to_build: how }) {
  byId("totals").textContent =
    `${counted(counts.all, "episode")}, ${counts.findings.toLocaleString("en")} with findings`;
  byId("files").textContent = files.length ? `Decisions go to ${files.join(", ")}` : "";
  byId("files").title = byId("files").textContent;
  const which = files.length ? "Some decisions" : "Decisions";
  banner("obstacles", obstacles.length > 0 && `${which} cannot be saved. ${obstacles.join(" ")}`);
  banner("unmatched", ...unmatched.map((text) => element("div", "", text)));
  const pending = element("strong", "", `${counted(counts.pending, "decision")} not built yet. `);
  const warning = how.warning && element("strong", "drop", `${how.warning} `);
  const command = element("code", how.command.includes("\n") ? "lines" : "", how.command);
  const parts = counts.pending ? [pending, warning, `${how.text} `, command] : [];
  // The user may have selected the command, to copy it.
  if (element("p", "", ...parts).textContent !== byId("pending").textContent) banner("pending", ...parts);
  byId("general").hidden = !general.length;
  byId("general").firstChild.textContent = `${counted(general.length, "finding")} about the whole dataset`;
  byId("general").lastChild.replaceChildren(...general.map((text) => element("li", "", text)));
}

function tableRow(row, page) {
  const { decision, reason, task, ranges, subtasks, marks, rating } = row.decided;
  const isGone = row.index === null;
  const picture = element(page.has_camera && !isGone ? "img" : "div", "thumbnail");
  if (picture.tagName === "IMG") {
    const src = address("thumbnail", { dataset: page.query.dataset, version: page.version, id: row.id });
    Object.assign(picture, { alt: "", loading: "lazy", fetchPriority: "low", src });
  }
  const kinds = new Set(row.findings.map((finding) => inWords(finding.kind)));
  const verdict = { keep: "Kept", drop: "Dropped" }[decision];
  const cells = [
    [picture],
    [line("source", row.source), line("quiet", task || row.task), line("quiet", attributesOf(row))],
    [line("", `${(row.length / page.fps).toFixed(1)} s`), line("quiet", `${row.length} fr.`)],
    [line("", row.smoothness?.toFixed(4))],
    [...kinds].map((kind) => element("span", "chip", kind)),
    [line("stars", "★".repeat(rating))],
    [
      line(decision, verdict),
      line("quiet", reason),
      row.is_unwanted && line("quiet", "Left out by rating"),
      task && line("quiet", "New task"),
      ranges.length > 0 && line("quiet", ranges.length > 1 ? `${ranges.length} pieces` : "Cut"),
      subtasks && line("quiet", counted(subtasks.filter(({ text }) => text).length, "subtask")),
      line(
        "quiet",
        Object.keys(marks)
          .filter((name) => marks[name].length)
          .join(", "),
      ),
      row.isUnsaved && (row.error ? line("drop", "Not saved") : line("quiet", "Saving…")),
      row.is_pending &&
        !row.isUnsaved &&
        line("unbuilt", isGone && !row.is_unwanted ? "Not back yet" : "Not built yet"),
    ],
  ];
  const tr = element("tr", decision === "drop" ? "dropped" : "", ...cells.map((cell) => element("td", "", ...cell)));
  tr.dataset.id = row.id;
  return tr;
}

export function markRow(place, scrolls) {
  for (const [number, row] of [...byId("rows").children].entries()) {
    row.setAttribute("aria-current", number === place);
    if (number === place && scrolls) row.scrollIntoView({ block: "nearest" });
  }
}
