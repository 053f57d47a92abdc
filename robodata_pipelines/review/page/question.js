// The dialog. It opens at once, even before the page has reached its episode, so that it gets all that is typed.

import { byId } from "./dom.js";

const dialog = byId("question");
const input = dialog.querySelector("input");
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
    dialog.showModal();
  }

  /** Resolves to what was typed, to `value` if nothing was, or to null if the user backs out. */
  async ask({ title, note = "", value = "" }) {
    if (current === this) {
      dialog.querySelector("h2").textContent = title;
      dialog.querySelector("p").textContent = note;
      if (this.typed === null) {
        input.value = value;
        input.select();
      }
    }
    return (await this.isConfirmed) ? (this.typed ?? value) : null;
  }
}

input.oninput = () => {
  current.typed = input.value;
};
// That asks for an empty text, also where the old one is not there yet.
input.onkeydown = ({ key }) => {
  if (["Backspace", "Delete"].includes(key) && !input.value) current.typed = "";
};
dialog.onsubmit = (event) => current.close(event.submitter.value === "yes");
// This event comes late, when the next question may be open.
dialog.onclose = () => dialog.open || current.close(false);
// A click beside the field, such as the second of a double click, must not take the keys from it.
dialog.onmousedown = (event) => {
  if (!event.target.closest("input, button, h2, p")) event.preventDefault();
};
