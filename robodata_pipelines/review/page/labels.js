// Works out an episode's cuts and labels after an edit. All times are the recording's own seconds.

/** Relates the frames that are shown to the recording, which lasts for `seconds`. The first of them is at `start`. */
export class Clock {
  constructor({ start, fps, length, seconds }) {
    Object.assign(this, { start, fps, length, end: Math.floor(seconds * 1000 + 1e-3) / 1000 });
  }

  /** Rounded down to a millisecond, so that it still means this frame. */
  time(frame) {
    return Math.min(this.end, Math.floor((this.start + frame / this.fps) * 1000 + 1e-3) / 1000);
  }

  /** The first one that is not before this time. */
  frame(time) {
    return Math.max(0, Math.min(this.length, Math.ceil((time - this.start - 0.001) * this.fps)));
  }
}

const inOrder = (spans) => spans.toSorted((first, second) => first[0] - second[0]);
export const holds = ([start, end], time) => start - 0.001 <= time && time < end - 0.001;
export const keptOf = (ranges, clock) => (ranges.length ? ranges : [[0, clock.end]]);
/** As review.yaml has them: none, if they keep the whole episode. */
export const asRanges = (kept, clock) =>
  kept.length === 1 && kept[0][0] === 0 && kept[0][1] >= clock.end ? [] : inOrder(kept);

export function gapsOf(kept, clock) {
  const edges = [0, ...kept.flat(), clock.end];
  const gaps = [...kept, null].map((_, place) => edges.slice(2 * place, 2 * place + 2));
  return gaps.filter(([start, end]) => start < end);
}

/** The piece that holds this time, or else the next, starts there. */
export function withStart(kept, time, clock) {
  const place = kept.findIndex(([, end]) => time < end - 0.001);
  return place < 0
    ? [...kept, [Math.max(time, kept.at(-1)[1]), clock.end]]
    : kept.with(place, [Math.max(time, kept[place - 1]?.[1] ?? 0), kept[place][1]]);
}

export function withEnd(kept, time) {
  const place = kept.findLastIndex(([start]) => start + 0.001 < time);
  if (place < 0) return [[0, Math.min(time, kept[0][0])], ...kept];
  return kept.with(place, [kept[place][0], Math.min(time, kept[place + 1]?.[0] ?? time)]);
}

export function withSplit(kept, time) {
  const parts = ([start, end]) => [
    [start, time],
    [time, end],
  ];
  return kept.flatMap((span) => (holds(span, time) && span[0] + 0.001 < time ? parts(span) : [span]));
}

/** It is joined with all that it touches. */
export function withSpan(spans, [start, end]) {
  const touched = spans.filter((span) => span[0] <= end && start <= span[1]);
  const edges = [start, end, ...touched.flat()];
  return inOrder([...spans.filter((span) => !touched.includes(span)), [Math.min(...edges), Math.max(...edges)]]);
}

/** It replaces one that starts at the same frame. */
export function withSubtask(subtasks, subtask, clock) {
  const same = subtasks.findLast(({ at }) => clock.frame(at) === clock.frame(subtask.at));
  const others = subtasks.filter((other) => other !== same);
  return [...others, { ...subtask, at: same?.at ?? subtask.at }].sort((first, second) => first.at - second.at);
}

export function withMark(marks, name, spans) {
  const others = Object.entries(marks).filter(([other]) => other !== name);
  return Object.fromEntries(spans.length ? [...others, [name, spans]] : others);
}

export const spansOf = (marks, name) => (Object.hasOwn(marks, name) ? marks[name] : []);
/** As the server stores it. */
export const markName = (text) =>
  text
    .trim()
    .replace(/^extra\./, "")
    .toLowerCase()
    .replace(/[ -]+/g, "_");

/** An edge is where a piece, a subtask or a mark starts or ends. It has the `field` of its decision, and a mark's `name`. */
export function edgesOf({ kept, subtasks, marks }) {
  const edges = (field, times, name) => [...new Set(times)].map((at) => ({ field, name, at }));
  return [
    ...edges("ranges", kept.flat()),
    ...edges(
      "subtasks",
      subtasks.map(({ at }) => at),
    ),
    ...Object.entries(marks).flatMap(([name, spans]) => edges("marks", spans.flat(), name)),
  ].sort((first, second) => first.at - second.at);
}

export const isSameLane = (first, second) => first.field === second?.field && first.name === second.name;
export const isSameEdge = (first, second) => isSameLane(first, second) && first.at === second.at;

/** The time of this frame, or of the nearest to it that leaves the edge between its neighbours. */
export function placeFor(labels, edge, frame, clock) {
  const times = edgesOf(labels)
    .filter((other) => isSameLane(other, edge))
    .map(({ at }) => at);
  const [before, after] = [-1, 1].map((by) => times[times.indexOf(edge.at) + by]);
  const lowest = before === undefined ? 0 : clock.frame(before) + 1;
  const highest = after === undefined ? clock.length - (edge.field === "subtasks") : clock.frame(after) - 1;
  const place = Math.max(lowest, Math.min(highest, frame));
  if (lowest > highest || place === clock.frame(edge.at)) return edge.at;
  // There nothing is cut, even if the recording reaches further than its frames.
  if (edge.field === "ranges" && place % clock.length === 0) return place ? clock.end : 0;
  return clock.time(place);
}

/** These two give the field of the decision that changes. */
export function moved({ kept, subtasks, marks }, { field, name, at }, to, clock) {
  const move = (spans) => spans.map((span) => span.map((time) => (time === at ? to : time)));
  if (field === "ranges") return { ranges: asRanges(move(kept), clock) };
  if (field === "marks") return { marks: withMark(marks, name, move(marks[name])) };
  return { subtasks: subtasks.map((subtask) => (subtask.at === at ? { ...subtask, at: to } : subtask)) };
}

export function without({ kept, subtasks, marks }, { field, name, at }, clock) {
  if (field === "subtasks") return { subtasks: subtasks.filter((subtask) => subtask.at !== at) };
  if (field === "marks") {
    const span = marks[name].findLast((span) => span.includes(at));
    return { marks: withMark(marks, name, marks[name].toSpliced(marks[name].indexOf(span), 1)) };
  }
  const gap = gapsOf(kept, clock).find((span) => span.includes(at));
  return { ranges: asRanges(withSpan(kept, gap ?? [at, at]), clock) };
}
