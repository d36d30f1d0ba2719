import { sendRequest, NO_RESPONSE_MESSAGE } from "./live.js";

const MESSAGE_BY_STATUS = { 401: "That is not the admin key.", 403: "That is the API key. The dashboard needs the admin key." };

document.getElementById("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = document.getElementById("key");
  // A header carries bytes, one to a character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key.value));
  const response = await sendRequest("/dashboard/session", { method: "POST", headers: { Authorization: `Bearer ${bytes}` } });
  if (response?.ok) return location.reload();
  document.getElementById("form-error").textContent = MESSAGE_BY_STATUS[response?.status] ?? NO_RESPONSE_MESSAGE;
  key.select();
});
