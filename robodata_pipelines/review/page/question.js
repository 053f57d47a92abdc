// The dialog. It opens at once, even before the page has reached its episode, so that it gets all that is typed.

import { button, byId } from "./dom.js";

const dialog = byId("question");
const input = dialog.querySelector("input");
const MOST_SUGGESTIONS = 8;
let current;

export class Question {
  constructor(title, action, hasText) {
    current?.close(false);
    current = this;
    this.typed = null;
    this.isConfirmed = new Promise((resolve) => {
      this.close = resolve;
    });
    dialog.querySelector("h2").textContent = title;
    dialog.querySelector("p").textContent = "";
    dialog.querySelector(".main").textContent = action;
    input.hidden = !hasText;
    input.value = "";
    dialog.querySelector(".main").disabled = false;
    this.suggestions = [];
    suggest();
    dialog.showModal();
  }

  /** There is nothing to confirm, or not yet. */
  wait(title, note = "") {
    if (current !== this) return;
    dialog.querySelector("h2").textContent = title;
    dialog.querySelector("p").textContent = note;
    dialog.querySelector(".main").disabled = true;
  }

  /** Resolves to what was typed, to `value` if nothing was, or to null if the user backs out. */
  async ask({ title, note = "", value = "", suggestions = [] }) {
    if (current === this) {
      dialog.querySelector("h2").textContent = title;
      dialog.querySelector("p").textContent = note;
      if (this.typed === null) {
        input.value = value;
        input.select();
      }
      const confirm = dialog.querySelector(".main");
      if (confirm.disabled) Object.assign(confirm, { disabled: false }).focus();
      this.suggestions = [...new Set(suggestions)];
      suggest();
    }
    return (await this.isConfirmed) ? (this.typed ?? value) : null;
  }
}

/** Offers the texts that hold what is typed, first those that start with it. */
function suggest() {
  const typed = (current.typed ?? "").toLowerCase();
  const place = (text) => text.toLowerCase().indexOf(typed);
  const texts = current.suggestions.filter((text) => place(text) >= 0 && text !== input.value);
  texts.sort((first, second) => Math.sign(place(first)) - Math.sign(place(second)));
  const buttons = texts.slice(0, MOST_SUGGESTIONS).map((text) => button(text, () => complete(text)));
  byId("suggestions").replaceChildren(...buttons);
  byId("suggestions").hidden = !buttons.length;
}

function complete(text) {
  input.value = text;
  input.focus();
  input.oninput();
}

input.oninput = () => {
  current.typed = input.value;
  suggest();
};
input.onkeydown = (event) => {
  const [{ key }, first] = [event, byId("suggestions").firstChild];
  if (key === "Tab" && !event.shiftKey && first) {
    event.preventDefault();
    complete(first.textContent);
  }
  // That asks for an empty text, also where the old one is not there yet.
  if (["Backspace", "Delete"].includes(key) && !input.value) current.typed = "";
};
dialog.onsubmit = (event) => current.close(event.submitter.value === "yes");
// This event comes late, when the next question may be open.
dialog.onclose = () => dialog.open || current.close(false);
// A click beside the field, such as the second of a double click, must not take the keys from it.
dialog.onmousedown = (event) => {
  if (!event.target.closest("input, button, h2, p")) event.preventDefault();
};
