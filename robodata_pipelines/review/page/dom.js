// Small helpers. Text only ever goes into the page as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

/** A line that is cut off with an ellipsis, and shown whole under the pointer. */
export function line(className, text) {
  return text && Object.assign(element("div", className, text), { title: text });
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const inWords = (kind) => kind.replaceAll("_", " ");
export const attributesOf = (row) =>
  Object.entries(row.attributes)
    .map((pair) => pair.join("="))
    .join(", ");

export const button = (text, onclick) => Object.assign(element("button", "", text), { type: "button", onclick });

export function banner(id, ...children) {
  byId(id).hidden = !children.some(Boolean);
  byId(id).replaceChildren(...children.filter(Boolean));
}

export function report(text) {
  Object.assign(byId("status"), { textContent: text, title: text });
}

/** Leaves a list alone if nothing in it has changed, since people may have it open. */
export function setOptions(select, options, value) {
  if (select.dataset.options !== JSON.stringify(options)) {
    select.dataset.options = JSON.stringify(options);
    select.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
  }
  select.value = value;
}
