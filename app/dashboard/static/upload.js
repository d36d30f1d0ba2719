// Sends the selected file for a preview, and again to store it. The service keeps no file in between.

import { announce, getErrorMessage, refreshPage } from "./live.js";

const [form, file, progressLabel, resultPanel] = ["upload", "file", "upload-progress", "result"].map((id) => document.getElementById(id));
let activeRequest = null;

function showProgress(stage, fraction) {
  progressLabel.hidden = false;
  progressLabel.querySelector("span").textContent = `${stage}: ${Math.floor(100 * fraction)}%`;
  progressLabel.querySelector("progress").value = fraction;
}

function showText(text) {
  resultPanel.replaceChildren(Object.assign(document.createElement("p"), { className: "notice", textContent: text }));
  announce(text);
}

function showResult({ html, bad_rows: badRows }) {
  resultPanel.innerHTML = html;
  if (badRows) document.getElementById("bad-rows").href = URL.createObjectURL(new Blob([badRows], { type: "text/csv" }));
  if (resultPanel.querySelector("[data-error]")) document.getElementById("options").open = true;
  announce(document.getElementById("import-summary").textContent);
}

function parseLastMessage({ status, responseText }) {
  const line = status === 200 && responseText.split("\n").at(-2);
  return line ? JSON.parse(line) : {};
}

function resetResult() {
  const previousRequest = activeRequest;
  activeRequest = null;
  previousRequest?.abort();
  progressLabel.hidden = true;
  resultPanel.replaceChildren();
}

// Only XMLHttpRequest tells how much of a body has been sent.
function uploadFile(isPreview) {
  resetResult();
  const [selectedFile] = file.files;
  if (!selectedFile) return;
  if (selectedFile.size > form.dataset.maxBytes) return showText("This file is too large to upload. Load it with pgcn import.");
  const options = [...new FormData(form)].filter(([, value]) => value);
  const query = new URLSearchParams([...options, ["name", selectedFile.name], ["dry_run", isPreview]]);
  const xhr = (activeRequest = new XMLHttpRequest());
  xhr.upload.onprogress = ({ loaded, total }) => showProgress("Sending", loaded / total || 0);
  xhr.onprogress = () => showProgress(isPreview ? "Checking" : "Importing", parseLastMessage(xhr).progress ?? 0);
  xhr.onloadend = () => {
    if (activeRequest !== xhr) return;
    progressLabel.hidden = true;
    form.firstElementChild.disabled = false;
    const message = parseLastMessage(xhr);
    if (message.html) showResult(message);
    else if (xhr.status > 200) showText(getErrorMessage({ status: xhr.status, text: xhr.responseText }));
    else showText(`The file could not be sent, or the response was interrupted. ${isPreview ? "Choose it again." : "The Imports page shows what was stored."}`);
    if (!isPreview) refreshPage();
  };
  xhr.open("POST", `${form.action}?${query}`);
  xhr.setRequestHeader("Content-Type", "application/octet-stream");
  xhr.send(selectedFile);
  showProgress("Sending", 0);
  form.firstElementChild.disabled = !isPreview;
}

// The import must match its preview, so any change to the form clears the preview.
form.addEventListener("input", resetResult);

form.addEventListener("change", ({ target }) => {
  document.getElementById("event-options").disabled = form.elements.kind.value !== "event";
  if (target.type !== "text") uploadFile(true);
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  uploadFile(true);
});

resultPanel.addEventListener("click", ({ target }) => {
  if (target.id !== "store") return;
  resultPanel.focus();
  uploadFile(false);
});

document.addEventListener("sent", ({ detail: requestLine }) => {
  if (requestLine !== document.getElementById("undo")?.dataset.send) return;
  if (resultPanel.contains(document.activeElement)) resultPanel.focus();
  showText("The import is taken back. The Imports page shows when all its events are gone.");
});
