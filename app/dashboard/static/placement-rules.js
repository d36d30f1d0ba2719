// The controls of the placement editor's form: its rows, pickers, dates and marks.

import { announce } from "./live.js";
import { attachPicker } from "./picker.js";
import { attachRuleBuilder } from "./rule-builder.js";

const form = document.getElementById("editor");

function attachInstant(input) {
  const field = input.nextElementSibling;
  const instant = new Date(field.value);
  if (!Number.isNaN(+instant)) input.value = new Date(instant - instant.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  input.addEventListener("input", () => (field.value = input.value && new Date(input.value).toISOString()));
}

function attachControls(root) {
  root.querySelectorAll(".picker").forEach(attachPicker);
  root.querySelectorAll(".builder").forEach(attachRuleBuilder);
  root.querySelectorAll("[data-instant]").forEach(attachInstant);
}

function appendRow(fieldset) {
  const row = document.importNode(fieldset.querySelector("template").content, true).firstElementChild;
  const usedPositions = new FormData(form).getAll("pin.position");
  const position = row.querySelector("[name='pin.position']");
  while (position && usedPositions.includes(position.value)) position.value = Number(position.value) + 1;
  fieldset.querySelector(".rule-rows").append(row);
  attachControls(row);
  return row;
}

function addPickedRow(fieldset, option) {
  const isListed = [...fieldset.querySelectorAll("[data-key]")].some(({ value }) => value === option.dataset.value);
  // An item may be pinned again, for other dates.
  if (isListed && fieldset.id !== "pin-rules") return announce("It is there already.");
  const row = appendRow(fieldset);
  row.querySelector("[data-key]").value = option.dataset.value;
  row.querySelector(".choice").replaceChildren(...option.querySelectorAll(":scope > :not(small)"));
  announce(`Added ${row.querySelector(".name").textContent}.`);
}

function markProblems() {
  for (const field of form.querySelectorAll("[aria-describedby]")) {
    field.ariaInvalid = Boolean(field.ariaDescribedByElements[0].querySelector(".field-error") && field.value);
  }
  for (const fieldset of form.querySelectorAll("fieldset:has(.rule-rows)")) {
    // The server numbers only the rows that are filled in.
    const rows = [...fieldset.querySelectorAll(".rule")].filter((row) => row.querySelector("[data-key]").value);
    rows.forEach((row, index) => row.classList.toggle("unmatched", Boolean(fieldset.querySelector(`[data-row="${index}"]`))));
  }
}

form.addEventListener("picked", ({ target, detail: option }) => {
  if (!target.name) addPickedRow(target.closest("fieldset"), option);
  form.requestSubmit();
});

form.addEventListener("click", ({ target }) => {
  const fieldset = target.closest("fieldset");
  if (target.matches("[data-add]")) appendRow(fieldset).querySelector("select, button").focus();
  if (!target.matches("[data-remove]")) return;
  target.closest(".rule").remove();
  fieldset.querySelector("[id^=add-]").focus();
  form.requestSubmit();
});

// An image that fails to load reveals the tile below it.
form.addEventListener("error", ({ target }) => target.matches("img") && target.remove(), { capture: true });
for (const image of form.querySelectorAll("img")) if (image.complete && !image.naturalWidth) image.remove();

document.addEventListener("swapped", markProblems);
attachControls(form);
markProblems();
