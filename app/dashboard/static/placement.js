// Saves, restores, copies and deletes a placement, and guards unsaved changes. live.js keeps the preview current.

import { announce, getErrorMessage, sendRequest, showActionError } from "./live.js";
import "./placement-rules.js";

const STALE_STATUS = 412;

const form = document.getElementById("editor");
const { name: nameField, etag: etagField, kind: kindField } = form.elements;
const kindStorageKey = `pgcn.previewKind.${nameField.value}`;
const readFields = () => Object.fromEntries([nameField, etagField].map(({ name, value }) => [name, value]));
const serializeForm = (extraFields = {}) => new URLSearchParams([...new FormData(form), ...Object.entries(extraFields)]);
const serializeRules = () => JSON.stringify([...form.querySelectorAll("#rules [name]")].map(({ name, value }) => [name, value]));
const buildEditorUrl = (name) => `${form.action}?${new URLSearchParams({ name })}`;

let savedRules = document.querySelector("#saving .done") ? serializeRules() : null;
let isSending = false;

function leaveTo(url) {
  savedRules = serializeRules();
  location.replace(url);
}

/** Returns the response if the request succeeds. Otherwise shows the error. */
async function sendChange(method, path, query) {
  showActionError("");
  const response = await sendRequest(`${form.action}${path}?${new URLSearchParams(query)}`, { method });
  if (response?.ok) return response;
  if (response?.status === STALE_STATUS) {
    showActionError("Nothing was changed: this placement is no longer as it was when you opened it.");
    document.getElementById("conflict").focus();
    scrollTo(0, 0);
  } else {
    showActionError(response ? getErrorMessage(response) : "The service did not answer, so that may not have been done.");
    form.querySelector(".field-error")?.scrollIntoView({ block: "center" });
  }
  form.requestSubmit();
}

const ACTIONS = {
  async save() {
    const pendingPicker = [...form.querySelectorAll("#rules .picker input")].find(({ value }) => value.trim());
    if (pendingPicker) {
      showActionError(`Nothing was saved: choose a match for “${pendingPicker.value}”, or clear that text.`);
      pendingPicker.focus();
      return pendingPicker.click();
    }
    const rules = serializeRules();
    const response = await sendChange("POST", "", serializeForm());
    if (!response) return;
    [savedRules, etagField.value] = [rules, JSON.parse(response.text).etag];
    announce("Saved.");
    form.requestSubmit();
  },
  async delete() {
    if (await sendChange("DELETE", "", readFields())) leaveTo("/dashboard/placements");
  },
  async restore({ revision }) {
    if (await sendChange("POST", "/restore", { ...readFields(), revision })) ACTIONS.discard();
  },
  async copy({ revision }) {
    const to = prompt("Name of the new placement")?.trim().replace(/\s+/g, " ");
    if (to && (await sendChange("POST", "/copy", { ...readFields(), revision, to }))) location.assign(buildEditorUrl(to));
  },
  merge: () => leaveTo(`${form.action}?${serializeForm({ merge: 1 })}`),
  discard: () => leaveTo(buildEditorUrl(nameField.value)),
};

async function runAction({ action, confirm: confirmation, ...parameters }) {
  if (isSending || (confirmation && !confirm(confirmation))) return;
  isSending = true;
  await ACTIONS[action](parameters);
  isSending = false;
}

document.addEventListener("click", ({ target, detail: clickCount }) => {
  if (target.dataset.action && clickCount < 2) runAction(target.dataset);
  if (target.id !== "show-preview") return;
  const preview = document.getElementById("preview");
  preview.focus({ preventScroll: true });
  preview.scrollIntoView();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  runAction({ action: "save" });
});

addEventListener("beforeunload", (event) => serializeRules() !== savedRules && event.preventDefault());
kindField.addEventListener("input", () => localStorage.setItem(kindStorageKey, kindField.value));

const rememberedKind = localStorage.getItem(kindStorageKey) ?? kindField.value;
// The address of a page that was left open holds old rules, but no change worth keeping.
if (document.querySelector("[data-unedited]")) ACTIONS.discard();
else if (!new URLSearchParams(location.search).has("kind") && rememberedKind !== kindField.value) {
  kindField.value = rememberedKind;
  form.requestSubmit();
}
