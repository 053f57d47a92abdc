// One plot for each joint, under one cursor. Names stay in the page's own labels, since Plotly would read them as markup.

import { byId, element, line } from "./dom.js";

const HEIGHT = 56;
const LABEL_WIDTH = 48;
let library;

/** It is large, so it is fetched only after the first picture is there. */
function plotly() {
  library ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "plotly.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      library = undefined;
      reject(new Error("The plots could not be loaded. The page tries again."));
    };
    document.head.append(script);
  });
  return library;
}

function colourOf(className) {
  const probe = document.body.appendChild(element("span", className));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export function clearPlots() {
  byId("joints").replaceChildren();
  byId("figure").style.visibility = "hidden";
  byId("cursor").style.left = 0;
}

export class Plots {
  /** `numbers` holds series column after another, each `length` long. */
  constructor(plots, numbers, length) {
    Object.assign(this, { plots, length });
    const features = [...new Set(plots.flatMap((plot) => plot.lines.map((series) => series.feature)))];
    this.lines = plots.flatMap((plot, row) =>
      plot.lines.map((series) => {
        const values = numbers.subarray(series.column * length, (series.column + 1) * length);
        return { ...series, row, values, shown: element("div", `line-${features.indexOf(series.feature)}`) };
      }),
    );
    const readouts = (row) => this.lines.filter((series) => series.row === row).map((series) => series.shown);
    const label = (plot, row) => element("div", "", line("joint", plot.title), ...readouts(row));
    byId("joints").replaceChildren(...plots.map(label));
    this.isClosed = false;
  }

  async draw() {
    const Plotly = await plotly();
    if (this.isClosed || !this.plots.length) return;
    const count = this.plots.length;
    const axis = (row) => (row ? row + 1 : "");
    const layout = {
      height: count * HEIGHT,
      width: byId("graph").clientWidth,
      margin: { l: 4, r: LABEL_WIDTH, t: 0, b: 0, autoexpand: false },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { size: 10, color: colourOf("quiet") },
      showlegend: false,
      xaxis: { visible: false, range: [0, this.length] },
    };
    const ticks = { side: "right", nticks: 3, showgrid: false, zeroline: false, exponentformat: "e" };
    for (const row of this.plots.keys()) {
      layout[`yaxis${axis(row)}`] = { domain: [1 - (row + 0.9) / count, 1 - (row + 0.1) / count], ...ticks };
    }
    const traces = this.lines.map(({ values, row, shown }) => ({
      y: values,
      yaxis: `y${axis(row)}`,
      mode: "lines",
      line: { width: 1.5, color: colourOf(shown.className) },
    }));
    await Plotly.react(byId("figure"), traces, layout, { staticPlot: true });
    if (this.isClosed) return;
    // Labels that differ only in a late digit are long.
    const widths = [...byId("figure").querySelectorAll("text")].map((label) => Math.ceil(label.getBBox().width) + 6);
    const right = Math.max(LABEL_WIDTH, ...widths);
    if (right > LABEL_WIDTH) await Plotly.relayout(byId("figure"), { "margin.r": right });
    if (this.isClosed) return;
    byId("playback").style.setProperty("--axis-width", `${right}px`);
    byId("figure").style.visibility = "";
  }

  moveTo(frame) {
    byId("cursor").style.left = `${(100 * frame) / this.length}%`;
    for (const { shown, label, values } of this.lines)
      shown.textContent = `${label} ${Number(values[frame].toPrecision(7))}`;
  }

  mark({ feature, dimension }) {
    const row = this.lines.find((series) => series.feature === feature && series.dimension === dimension)?.row;
    for (const [number, label] of [...byId("joints").children].entries()) {
      label.classList.toggle("marked", number === row);
      if (number === row) label.scrollIntoView({ block: "nearest" });
    }
  }
}
