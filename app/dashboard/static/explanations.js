// Hovering or focusing a recommendation highlights its reasons, and the reverse.

function updateHighlights({ target }) {
  const getReasonIds = (element) => JSON.parse(element?.dataset.reasonIds ?? "[]");
  const reasonIds = getReasonIds(target.closest("[data-reason-ids]"));
  const itemId = target.closest("[data-item]")?.dataset.item;
  for (const item of document.querySelectorAll("[data-item]")) {
    item.classList.toggle("highlighted", reasonIds.includes(item.dataset.item));
  }
  for (const result of document.querySelectorAll("[data-reason-ids]")) {
    result.classList.toggle("highlighted", getReasonIds(result).includes(itemId));
  }
}

document.addEventListener("pointerover", updateHighlights);
document.addEventListener("focusin", updateHighlights);
