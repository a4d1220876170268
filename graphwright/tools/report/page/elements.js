"use strict";
// Children that are strings become text nodes. Nothing in this page parses markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

// If the focus was within, it goes to what has the same key now, or else to the element itself.
function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  if (!focused || focused === element) return;
  const keyOf = (each) => each.dataset.key ?? each.textContent;
  const heir = [...element.querySelectorAll("button, [tabindex]")].find((each) => keyOf(each) === keyOf(focused));
  (heir ?? element.querySelector(".chosen, .box") ?? element.closest("[tabindex]"))?.focus({ preventScroll: true });
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const button = (label, onclick, more = {}) => html("button", { type: "button", onclick, ...more }, label);
const quiet = (...children) => html("span", { class: "quiet" }, children);
const code = (words) => html("code", {}, words);
const amount = (n) => n.toLocaleString("en");
const counted = (n, noun) => `${amount(n)} ${noun}${n === 1 ? "" : "s"}`;
const joined = (items, glue) => items.map((item, i) => (i ? [glue, item] : item));
const some = (items, most, show) =>
  [joined(items.slice(0, most).map(show), ", "), items.length > most && ` and ${amount(items.length - most)} more`];

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}

