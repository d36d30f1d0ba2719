// Maintains the history in the URL, and animates the rank changes after each click.

import { announce } from "./live.js";

const ANIMATION_OPTIONS = { duration: 450, easing: "cubic-bezier(.2, .8, .2, 1)", fill: "backwards" };
const STAGGER_MS = 22;

const findProducts = () => [...document.querySelectorAll("[data-product]")];
const findHistoryItems = () => [...document.querySelectorAll("#visit [data-item]")];
const serializeHistory = () => JSON.stringify(findHistoryItems().map((step) => step.dataset.item));
const animateFrom = (element, from, delay = 0) =>
  matchMedia("(prefers-reduced-motion)").matches ||
  element.animate([{ ...from, offset: 0 }], { ...ANIMATION_OPTIONS, delay });

let previousLayout, previousHistory, previousLength;

function addBadge(product, text, kind) {
  product.append(Object.assign(document.createElement("span"), { className: `move ${kind}`, textContent: text }));
}

function showRankChange(product, rank) {
  const previous = previousLayout.get(product.dataset.product);
  if (!previous) {
    addBadge(product, "new", "new");
    return animateFrom(product, { opacity: 0, transform: "translateY(18px) scale(.92)" }, rank * STAGGER_MS);
  }
  if (previous.rank > rank) addBadge(product, `↑ ${previous.rank - rank}`, "up");
  if (previous.rank < rank) addBadge(product, `↓ ${rank - previous.rank}`, "down");
  animateFrom(product, { transform: `translate(${previous.x - product.offsetLeft}px, ${previous.y - product.offsetTop}px)` });
}

function scrollToLatestItem() {
  const historyList = document.querySelector("#visit ol");
  historyList.scrollLeft = historyList.scrollWidth;
}

// A link's URL holds the history at render time, so rebuild it from the latest navigation.
document.addEventListener("navigating", (event) => {
  const { url, previous, link } = event.detail;
  const { add, remove, clear } = link?.dataset ?? {};
  const items = clear === undefined ? previous.searchParams.getAll("item") : [];
  if (add && add !== items.at(-1)) items.push(add);
  if (items.includes(remove)) {
    const index = findHistoryItems().indexOf(link.parentElement);
    items.splice(items[index] === remove ? index : items.indexOf(remove), 1);
  }
  url.searchParams.delete("item");
  const maxLength = document.getElementById("visit").dataset.maxLength;
  for (const item of items.slice(-maxLength)) url.searchParams.append("item", item);
});

document.addEventListener("swapping", () => {
  previousLayout = new Map(
    findProducts().map((product, rank) => [product.dataset.product, { rank, x: product.offsetLeft, y: product.offsetTop }]),
  );
  [previousHistory, previousLength] = [serializeHistory(), findHistoryItems().length];
});

document.addEventListener("swapped", () => {
  scrollToLatestItem();
  if (serializeHistory() === previousHistory) return;
  findProducts().forEach(showRankChange);
  if (findHistoryItems().length > previousLength) animateFrom(findHistoryItems().at(-1), { opacity: 0, transform: "scale(.6)" });
  const first = document.querySelector("[data-product] .name");
  announce(first ? `The list now starts with ${first.textContent}.` : "");
  // On a phone the catalog is below the list.
  const recommendations = document.getElementById("recommendations");
  if (recommendations.getBoundingClientRect().top < -innerHeight / 2) recommendations.scrollIntoView();
});

scrollToLatestItem();
