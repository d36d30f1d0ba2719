// Updates a page in place. The server renders whole pages; this swaps in each [data-region]
// that has changed, and fires "swapping" and "swapped" on the document around that.
//
//   a[data-live], form[data-live]   go to their URL without a reload, after firing "navigating"
//   button[data-send="POST /x"]     calls the API, fires "sent" and updates the page; data-confirm asks first
//   main[data-polls]                keeps itself up to date
//
// Inside a region, give each control an id: it then keeps the focus through a swap.

const POLL_INTERVAL_MS = 2000;
const DEBOUNCE_MS = 150;
const STALE_WARNING_MS = 5000;
const REQUEST_TIMEOUT_MS = 30_000;
const CLICK_GUARD_MS = 600;
export const NO_RESPONSE_MESSAGE = "The service does not answer.";

const findRegions = (page) => [...page.querySelectorAll("[data-region]")];
const htmlByRegionId = new Map(findRegions(document).map((region) => [region.id, region.innerHTML]));
const createTextSetter = (id) => (text) => {
  const element = document.getElementById(id);
  if (element.textContent !== text) element.textContent = text;
};
// A connection error clears on the next successful load; an action error, on dismissal or the next action.
const showConnectionError = createTextSetter("connection-error");
export const showActionError = createTextSetter("action-error");
export const announce = createTextSetter("announcement");

let loadedAt = new Date();
let activeController = null;
let pendingUrl = null; // the target URL, while a navigation is pending
let pendingNavigation; // resolves when that navigation ends
let isSending = false;
const displacedAt = new Map(); // by button id, when it last moved onto another button's position

const showStaleWarning = (reason) => showConnectionError(`${reason} This page is as of ${loadedAt.toLocaleTimeString()}.`);
const parseHtml = (html) => new DOMParser().parseFromString(html, "text/html");

/** Returns the response with its body as text, or null on a network error or timeout. */
export async function sendRequest(url, options = {}, controller = new AbortController()) {
  const warningTimer = setTimeout(() => showStaleWarning(NO_RESPONSE_MESSAGE), STALE_WARNING_MS);
  const abortTimer = setTimeout(() => controller.abort(), REQUEST_TIMEOUT_MS);
  try {
    const response = await fetch(url, { ...options, signal: controller.signal });
    return { ok: response.ok, status: response.status, text: await response.text() };
  } catch {
    return null;
  } finally {
    [warningTimer, abortTimer].forEach(clearTimeout);
  }
}

/** Returns the `detail` of an API error or an error page. A proxy's response may have neither. */
export function getErrorMessage(response) {
  if (!response) return NO_RESPONSE_MESSAGE;
  try {
    return JSON.parse(response.text).detail.replace(/^(.)(.*?)\.?$/s, (_, first, rest) => `${first.toUpperCase()}${rest}.`);
  } catch {
    return parseHtml(response.text).getElementById("detail")?.textContent ?? `The service answers with error ${response.status}.`;
  }
}

async function loadPage(url, onLoaded = () => {}) {
  activeController?.abort();
  const controller = (activeController = new AbortController());
  const response = await sendRequest(url, {}, controller);
  if (activeController !== controller) return;
  activeController = pendingUrl = null;
  if (response?.status === 401) return location.reload();
  if (!response?.ok) return showStaleWarning(getErrorMessage(response));
  const page = parseHtml(response.text);
  onLoaded(page);
  swapRegions(page);
  loadedAt = new Date();
  showConnectionError("");
}

/** Reloads the regions after any pending navigation, whose response may predate the change. */
export async function refreshPage() {
  while (pendingUrl) await pendingNavigation;
  await loadPage(location.href);
}

function navigate(href, link, onLoaded) {
  const url = new URL(href);
  const detail = { url, link, previous: pendingUrl ?? new URL(location.href) };
  document.dispatchEvent(new CustomEvent("navigating", { detail }));
  pendingUrl = url;
  pendingNavigation = loadPage(url, (page) => onLoaded(url, page));
}

const getButtonBoxes = () =>
  [...document.querySelectorAll("[data-send]")].map((button) => [button.id, button.getBoundingClientRect()]);
const boxesOverlap = (a, b) => a.top < b.bottom && b.top < a.bottom && a.left < b.right && b.left < a.right;

function swapRegions(page) {
  const changed = findRegions(page).filter((region) => htmlByRegionId.get(region.id) !== region.innerHTML);
  if (!changed.length) return;
  const focused = document.activeElement;
  const focusedRegion = focused.closest("[data-region]");
  const boxes = getButtonBoxes();
  document.dispatchEvent(new Event("swapping"));
  for (const region of changed) {
    htmlByRegionId.set(region.id, region.innerHTML);
    document.getElementById(region.id)?.replaceChildren(...region.childNodes);
  }
  if (!focused.isConnected) restoreFocus(focused, focusedRegion);
  document.dispatchEvent(new Event("swapped"));
  for (const [id, box] of getButtonBoxes()) {
    if (boxes.some(([other, previousBox]) => other !== id && boxesOverlap(box, previousBox))) displacedAt.set(id, performance.now());
  }
}

function restoreFocus(removedElement, region) {
  const focusable = [...region.querySelectorAll("a, button, [tabindex]")];
  const replacement = focusable.find((element) => (removedElement.id ? element.id === removedElement.id : element.href === removedElement.href));
  (replacement ?? focusable[0] ?? document.querySelector("main")).focus({ preventScroll: true });
}

function copySearchText(page) {
  const [currentInput, loadedInput] = [document, page].map((root) => root.querySelector("input[type=search]"));
  if (currentInput) currentInput.value = loadedInput.value;
}

// Ignore the second click of a double click, and a click on a button that has just moved onto
// another's position. A key press (detail 0) always targets the focused button.
function isIntentionalClick(click, button) {
  const isSettled = performance.now() - (displacedAt.get(button.id) ?? -Infinity) > CLICK_GUARD_MS;
  return click.detail === 0 || (click.detail === 1 && isSettled);
}

async function sendAction({ send: requestLine, confirm: confirmation }) {
  if (isSending || (confirmation && !confirm(confirmation))) return;
  isSending = true;
  showActionError("");
  const [method, url] = requestLine.split(" ");
  const response = await sendRequest(url, { method });
  if (!response?.ok) showActionError(response ? getErrorMessage(response) : "The service did not answer, so that may not have been done.");
  if (response?.ok) document.dispatchEvent(new CustomEvent("sent", { detail: requestLine }));
  await refreshPage();
  isSending = false;
}

document.addEventListener("click", (event) => {
  if (event.target.id === "dismiss") showActionError("");
  const button = event.target.closest("[data-send]");
  if (button && isIntentionalClick(event, button)) sendAction(button.dataset);
  const link = event.target.closest("a[data-live]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (event.detail === 2) return;
  navigate(link.href, link, (url, page) => {
    history.pushState(null, "", url);
    copySearchText(page);
  });
});

for (const form of document.querySelectorAll("form[data-live]")) {
  let debounceTimer;
  form.addEventListener("input", () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => form.requestSubmit(), DEBOUNCE_MS);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const query = new URLSearchParams(new FormData(form));
    navigate(`${form.action}?${query}`, null, (url) => history.replaceState(null, "", url));
  });
}

addEventListener("popstate", () => {
  pendingUrl = null;
  if (htmlByRegionId.size) loadPage(location.href, copySearchText);
});

if (document.querySelector("main[data-polls]")) {
  // A swap between the press and the release would lose the click.
  const isBusy = () => activeController || document.querySelector("main :is(a, button):active");
  setInterval(() => document.hidden || isBusy() || loadPage(location.href), POLL_INTERVAL_MS);
}
