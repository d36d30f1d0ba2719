// A combobox whose options the server searches. A choice fires "picked" on its input.

import { announce, getErrorMessage, sendRequest } from "./live.js";

const DEBOUNCE_MS = 150;

export function attachPicker(picker) {
  const [input, listbox] = picker.children;
  const findOptions = () => [...listbox.querySelectorAll("[data-value]")];
  const findActiveOption = () => listbox.querySelector("[aria-selected]");
  let debounceTimer, controller;
  let loadedText = null; // the text that the open list matches

  function activateOption(option) {
    findActiveOption()?.removeAttribute("aria-selected");
    input.removeAttribute("aria-activedescendant");
    if (!option) return;
    option.ariaSelected = true;
    input.setAttribute("aria-activedescendant", option.id);
    option.scrollIntoView({ block: "nearest" });
  }

  function cancelSearch() {
    clearTimeout(debounceTimer);
    controller?.abort();
    loadedText = null;
  }

  function closeList() {
    cancelSearch();
    activateOption(null);
    listbox.hidden = true;
    input.ariaExpanded = false;
  }

  async function openList(text = input.value) {
    cancelSearch();
    const { signal } = (controller = new AbortController());
    const response = await sendRequest(`/dashboard/picker?${new URLSearchParams({ source: picker.dataset.source, q: text })}`, {}, controller);
    if (signal.aborted) return;
    if (response?.ok) listbox.innerHTML = response.text;
    else listbox.replaceChildren(Object.assign(document.createElement("li"), { textContent: getErrorMessage(response) }));
    findOptions().forEach((option, index) => (option.id = `${listbox.id}-${index}`));
    [listbox.hidden, input.ariaExpanded, loadedText] = [false, true, input.value];
    // Text that matches nothing is used only on request.
    const firstMatch = listbox.querySelector("[data-value]:not([data-fallback])");
    activateOption(firstMatch);
    if (!firstMatch) announce("Nothing matches.");
  }

  function pickOption(option) {
    if (!option) return;
    closeList();
    input.value = input.name ? option.dataset.value : "";
    input.dispatchEvent(new CustomEvent("picked", { detail: option, bubbles: true }));
  }

  input.addEventListener("input", (event) => {
    if (!input.name) event.stopPropagation(); // The form has not changed.
    cancelSearch();
    debounceTimer = setTimeout(openList, DEBOUNCE_MS);
  });
  input.addEventListener("keydown", async (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") closeList();
    if (event.isComposing || (!step && event.key !== "Enter")) return;
    event.preventDefault();
    const isCurrent = loadedText === input.value;
    if (!isCurrent) await openList();
    const options = findOptions();
    if (step && isCurrent) activateOption(options.at((options.indexOf(findActiveOption()) + step) % options.length));
    if (!step && (isCurrent || input.value) && loadedText === input.value) pickOption(findActiveOption());
  });
  input.addEventListener("click", () => openList(input.name ? "" : input.value));
  input.addEventListener("blur", closeList);
  listbox.addEventListener("mousedown", (event) => event.preventDefault()); // The input keeps the focus.
  listbox.addEventListener("click", ({ target }) => pickOption(target.closest("[data-value]")));
}
