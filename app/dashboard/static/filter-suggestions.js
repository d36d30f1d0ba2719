// Offers the next word of a filter's text: an attribute, an operator or a frequent value.

import { NAME, formatLiteral } from "./conditions.js";

const MAX_SUGGESTIONS = 12;
const BEFORE_VALUE = new RegExp(`(${NAME})\\s*(?:[<>=!]+|(?:not\\s+)?in\\s*\\((?:[^)]*,)?)\\s*('[^']*|[^\\s',()]*)$`, "iu");
const BEFORE_NAME = /(?:^|\(|\b(?:and|or|not)\s)\s*([^\s()<>=!']*)$/i;
const BEFORE_OPERATOR = new RegExp(`(${NAME})\\s+$`, "u");

/** Returns the tokens that may follow `text`, and the prefix that is already typed. */
function getCompletions(text, attributes) {
  const [, token, value] = text.match(BEFORE_VALUE) ?? [];
  if (token) return [attributes.get(token)?.values.map(formatLiteral) ?? [], value];
  const [, name] = text.match(BEFORE_NAME) ?? [];
  if (name !== undefined) return [[...attributes.keys()], name];
  if (attributes.has(text.match(BEFORE_OPERATOR)?.[1])) return [["=", "!=", "<", "<=", ">", ">=", "IN (", "BETWEEN", "CONTAINS"], ""];
  return [text.endsWith(" ") ? ["AND", "OR"] : [], ""];
}

export function attachSuggestions(textarea, attributes) {
  function showSuggestions() {
    const [choices, prefix] = getCompletions(textarea.value.slice(0, textarea.selectionStart), attributes);
    const matches = choices.filter((word) => word !== prefix && word.toLowerCase().includes(prefix.replace(/^'/, "").toLowerCase()));
    const buttons = matches.slice(0, MAX_SUGGESTIONS).map((word) => {
      const button = Object.assign(document.createElement("button"), { type: "button", textContent: word });
      button.addEventListener("click", () => {
        textarea.setRangeText(`${word} `, textarea.selectionStart - prefix.length, textarea.selectionEnd, "end");
        textarea.focus();
        textarea.dispatchEvent(new Event("input", { bubbles: true }));
      });
      return button;
    });
    textarea.nextElementSibling.replaceChildren(...buttons);
  }

  for (const type of ["focus", "input", "keyup", "click"]) textarea.addEventListener(type, showSuggestions);
}
