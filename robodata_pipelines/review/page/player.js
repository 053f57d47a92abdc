// Shows all cameras at one frame. Pictures come in strips of frames, and a frame is shown only when all have it.

import { request } from "./api.js";
import { byId, element } from "./dom.js";

const STRIPS_AHEAD = 2;
const STRIPS_KEPT = 6;

/** The empty frames stay, so that the page does not jump. */
export function clearPlayer() {
  for (const canvas of byId("cameras").querySelectorAll("canvas")) {
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
  }
  byId("position").textContent = "Loading…";
  byId("scrubber").value = 0;
}

export class Player {
  /** `onFrame` is called for each frame as it appears, and `onError` if one cannot be had. */
  constructor({ episode, length, fps, start, cameras, strip, onFrame, onError }) {
    Object.assign(this, { episode, length, fps, start, cameras, strip, onFrame, onError });
    this.wanted = 0;
    this.strips = new Map();
    this.run = null;
    this.isClosed = false;
    this.canvases = cameras.map(() => element("canvas", ""));
    byId("cameras").replaceChildren(...cameras.map((camera, place) => this.figure(camera, this.canvases[place])));
    byId("scrubber").max = length - 1;
    byId("play").textContent = "Play";
  }

  figure({ name, size: [height, width], box }, canvas) {
    Object.assign(canvas, { width, height });
    const caption = element("figcaption", "", name.replace(/^observation\.(images\.)?/, ""));
    caption.title = name;
    const figure = element("figure", "", canvas, caption);
    const columns = this.cameras.length > 4 ? Math.ceil(this.cameras.length / 2) : this.cameras.length;
    const tallest = this.cameras.length > 4 ? 19 : 31;
    figure.style.width = `min(${100 / columns}% - 6px, ${(tallest * width) / height}vh)`;
    if (box) {
      const [top, left, tall, wide] = box.map((side, axis) => `${(100 * side) / (axis % 2 ? width : height)}%`);
      Object.assign(figure.appendChild(element("div", "box", "crop")).style, { top, left, height: tall, width: wide });
    }
    return figure;
  }

  load(number) {
    if (!this.strips.has(number)) {
      const controller = new AbortController();
      const { signal } = controller;
      const fetchStrip = async ({ name }) =>
        createImageBitmap(await request("strip", { ...this.episode, camera: name, number }, "blob", { signal }));
      const pictures = Promise.all(this.cameras.map(fetchStrip));
      pictures.catch(() => this.strips.get(number)?.controller === controller && this.strips.delete(number));
      this.strips.set(number, { pictures, controller });
    }
    return this.strips.get(number).pictures;
  }

  forget(isFar) {
    for (const [number, { pictures, controller }] of [...this.strips].filter(([number]) => isFar(number))) {
      this.strips.delete(number);
      controller.abort();
      pictures.then(
        (all) => all.map((picture) => picture.close()),
        () => {},
      );
    }
  }

  /** Resolves to whether the frame was shown. A later request replaces an earlier one that is still loading. */
  async show(requested) {
    const frame = Math.max(0, Math.min(this.length - 1, requested));
    const number = Math.floor(frame / this.strip);
    this.wanted = frame;
    byId("scrubber").value = frame;
    byId("playback").classList.add("waiting");
    this.forget((other) => Math.abs(other - number) > STRIPS_KEPT / 2);
    let pictures;
    try {
      pictures = await this.load(number);
    } catch (error) {
      if (error.name !== "AbortError" && !this.isClosed) this.onError(error);
      return false;
    }
    if (frame !== this.wanted || this.isClosed) return false;
    this.draw(pictures, frame - number * this.strip, Math.min(this.strip, this.length - number * this.strip));
    byId("playback").classList.remove("waiting");
    byId("position").textContent = `frame ${frame} of ${this.length} · ${(this.start + frame / this.fps).toFixed(2)} s`;
    this.onFrame(frame);
    for (let next = number + 1; next <= number + STRIPS_AHEAD && next * this.strip < this.length; next++)
      this.load(next);
    return true;
  }

  draw(pictures, place, count) {
    for (const [camera, picture] of pictures.entries()) {
      const [canvas, width, height] = [this.canvases[camera], picture.width, picture.height / count];
      if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
      canvas.getContext("2d").drawImage(picture, 0, place * height, width, height, 0, 0, width, height);
    }
  }

  seek(frame) {
    this.pause();
    return this.show(frame);
  }

  pause() {
    this.run = null;
    byId("play").textContent = "Play";
  }

  /** Time stands still while a strip loads, so that a slow server skips nothing. */
  async toggle() {
    if (this.run) return this.pause();
    const run = {};
    this.run = run;
    byId("play").textContent = "Pause";
    let place = this.wanted < this.length - 1 ? this.wanted : 0;
    let before = performance.now();
    while (this.run === run && (await this.show(Math.floor(place))) && this.wanted < this.length - 1) {
      const now = await new Promise(requestAnimationFrame);
      place += (Math.max(0, Math.min(now - before, 100)) / 1000) * this.fps * byId("speed").value;
      before = now;
    }
    if (this.run === run) this.pause();
  }

  close() {
    this.isClosed = true;
    this.pause();
    this.forget(() => true);
  }
}
