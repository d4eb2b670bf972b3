// What the pages share: calls to the server, messages that end with their cause, and presses that act once.
"use strict";

const $ = (selector, root = document) => root.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);

// The server

const GATEWAY_STATUSES = [502, 503, 504];

function failure(message, facts) {
  return Object.assign(new Error(message), facts);
}

// The API key, as the bytes that the server compares.
const keyBytes = () => new TextEncoder().encode(sessionStorage.getItem("key") ?? "");

// Resolves to the whole body, as a Blob. An error has the reply's `status` and `param`, or else `isOutage`.
async function call(path, options) {
  const headers = { "X-Requested-With": "fetch" }; // Or a 401 would open the browser's own password dialog.
  if (keyBytes().length) headers.Authorization = `Bearer ${String.fromCharCode(...keyBytes())}`;
  let response, body;
  try {
    response = await fetch(new URL(path, location.origin + location.pathname), { ...options, headers });
    body = await response.blob();
  } catch (error) {
    throw error.name === "AbortError" ? error : failure("The server does not answer.", { isOutage: true });
  }
  const { ok, status } = response;
  const refusal = ok ? null : await refusalIn(body);
  if (!refusal && GATEWAY_STATUSES.includes(status)) throw failure("The server does not answer.", { isOutage: true });
  for (const element of document.querySelectorAll("[data-outage]")) report(element, null);
  if (ok) return body;
  throw failure(refusal?.message ?? `The server answered with error ${status}.`, { status, param: refusal?.param });
}

async function refusalIn(body) {
  try {
    return JSON.parse(await body.text()).error;
  } catch {
    return null; // A proxy's reply is not JSON.
  }
}

async function callJson(path, options) {
  const text = await (await call(path, options)).text();
  return JSON.parse(text.replace(/"seed":(\d+)/g, '"seed":"$1"')); // A seed has 64 bits, and a number here 53.
}

// Shows an error, or none. One about an outage goes away with the server's next answer.
function report(element, error, text = error?.message) {
  element.textContent = text ?? "";
  element.toggleAttribute("data-outage", Boolean(error?.isOutage));
}

// Presses. Every control acts on a click, which a key or a finger also causes, so all repeats are dropped here.
// That includes a second click that lands on whatever the first one has moved under the pointer.

const CONTROLS = "button, a, summary, [type=file], .zoom";
const DOUBLE_MS = 400, DOUBLE_PIXELS = 30;
let lastClick = null;

function isRepeat(click) {
  if (click.detail > 1) return true;
  if (click.pointerType === "mouse" || !lastClick) return false;
  // Browsers count a mouse's clicks, but not key presses, and not all count taps.
  const distance = Math.hypot(click.clientX - lastClick.clientX, click.clientY - lastClick.clientY);
  return distance < DOUBLE_PIXELS && click.timeStamp - lastClick.timeStamp < DOUBLE_MS;
}

function drop(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

addEventListener("click", (event) => {
  const control = event.target.closest(CONTROLS);
  if (!control) return;
  if (control.ariaDisabled || isRepeat(event)) drop(event);
  lastClick = event;
}, true);
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== " ") lastClick = null;
  if (event.key === "Enter" && event.repeat && !event.target.matches("textarea")) drop(event);
}, true);
addEventListener("input", () => (lastClick = null), true);

// The button ignores presses until the work is done. `disabled` would also take the focus from it.
async function whileBusy(button, work) {
  button.ariaDisabled = "true";
  try {
    await work();
  } finally {
    button.ariaDisabled = null;
  }
}
