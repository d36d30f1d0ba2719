// Starts the experiment of the form. live.js keeps the form's preview up to date.

import { sendRequest, getErrorMessage } from "./live.js";

const form = document.getElementById("start");

// Polling reloads the URL, so it must hold the preview's defaults, which change with new events.
if (form) history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);

form?.addEventListener("submit", async (event) => {
  const errorLine = document.getElementById("form-error");
  errorLine.textContent = "";
  // With no submitter, live.js is only updating the preview.
  if (!event.submitter || !form.reportValidity()) return;
  const query = new URLSearchParams(new FormData(form));
  const etags = JSON.parse(document.getElementById("etags").dataset.etags);
  for (const name of [query.get("placement"), ...["control", "challenger"].map((role) => query.get(role).replace(/^like /, ""))]) {
    if (Object.hasOwn(etags, name)) query.append("etag", etags[name]);
  }
  const response = await sendRequest(`${form.action}?${query}`, { method: "POST" });
  if (response?.ok) return location.assign(form.action);
  errorLine.textContent = getErrorMessage(response);
});
