// Edits a filter as rows of conditions. The form submits only the text, which the rows rewrite.

import { OPERATORS, countValues, formatConditions, formatLiteral, getOperator, parseConditions, parseLiteral } from "./conditions.js";
import { attachSuggestions } from "./filter-suggestions.js";

const ATTRIBUTE_LABELS = new Map([["age_days", "age in days"], ["item_id", "item id"]]);
const END_OF_DAY = "T23:59:59.999";
const INPUT_TYPES = { number: "number", date: "date" };
// Each is offered if an attribute fits.
const PRESETS = [
  { label: "Price range", pattern: /price/i, type: "number" },
  { label: "Brand", pattern: /brand|vendor|manufacturer/i, type: "text" },
  { label: "In stock", pattern: /stock|inventory|quantity/i, type: "number", operator: "above", values: ["0"] },
  { label: "In stock", pattern: /^(is_)?in_?stock$/i, type: "boolean" },
  { label: "Date", pattern: /./, type: "date", operator: "min" },
  { label: "New items", pattern: /^age_days$/, type: "number", operator: "max", values: ["30"] },
  { label: "Other", pattern: /^title$/, type: "text", operator: "contains" },
];

const attributes = new Map(JSON.parse(document.getElementById("editor").dataset.attributes).map((choice) => [choice.token, choice]));
const getType = (token) => attributes.get(token)?.type ?? "text";
const getDefaultOperator = (token) => OPERATORS.find(({ types }) => types.includes(getType(token))).id;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSelect(ariaLabel, entries, selected, oninput) {
  const options = entries.map(([value, label]) => new Option(label, value, false, value === selected));
  return createElement("select", { ariaLabel, oninput: ({ target }) => oninput(target.value) }, ...options);
}

function getValueListId(token) {
  const id = `values-${[...attributes.keys()].indexOf(token)}`;
  const options = (attributes.get(token)?.values ?? []).map((value) => new Option(value));
  if (!document.getElementById(id)) document.body.append(createElement("datalist", { id }, ...options));
  return id;
}

function createValueInput(condition, index) {
  const [type, literal] = [getType(condition.token), condition.values[index] ?? ""];
  const label = condition.operator === "between" ? ["from", "to"][index] : index ? "or" : "value";
  const input = createElement("input", { type: INPUT_TYPES[type] ?? "text", step: "any", ariaLabel: label, placeholder: label });
  // A last day is included whole.
  const suffix = type === "date" && (label === "to" || condition.operator === "max") ? END_OF_DAY : "";
  input.value = parseLiteral(literal).replace(suffix, "");
  // A value that the typed input cannot hold, such as a time of day, is shown as text.
  if (literal && !input.value) Object.assign(input, { type: "text", value: parseLiteral(literal) });
  if (type === "text") input.setAttribute("list", getValueListId(condition.token));
  input.oninput = () => {
    condition.values[index] = input.value && formatLiteral(input.type === "number" ? input.valueAsNumber : input.value + (input.type === "date" ? suffix : ""));
    const takesMore = countValues(getOperator(condition.operator)) === Infinity;
    if (takesMore && !input.nextElementSibling) input.after(createValueInput(condition, index + 1));
  };
  return input;
}

export function attachRuleBuilder(builder) {
  const [rows, presets, details] = builder.children;
  const textarea = details.querySelector("textarea");
  let model; // null while the text needs more than the builder has

  function createRow(condition, rowIndex) {
    const { token, operator, values } = condition;
    const type = getType(token);
    const tokens = [...new Set([...attributes.keys(), token])].map((each) => [each, ATTRIBUTE_LABELS.get(each) ?? each.replaceAll("`", "")]);
    const operators = OPERATORS.filter(({ id, types }) => types.includes(type) || id === operator);
    const updateCondition = (change, controlIndex) => {
      Object.assign(condition, change);
      condition.values = condition.values.slice(0, countValues(getOperator(condition.operator)));
      renderRows();
      focusRow(rowIndex, controlIndex);
    };
    const removeCondition = () => {
      model.conditions.splice(rowIndex, 1);
      renderRows();
      presets.lastChild.focus();
      rows.dispatchEvent(new Event("input", { bubbles: true }));
    };
    const valueCount = countValues(getOperator(operator));
    const inputs = Array.from({ length: valueCount === Infinity ? values.length + 1 : valueCount }, (_, index) => createValueInput(condition, index));
    return createElement(
      "div",
      { className: "condition" },
      createSelect("Attribute", tokens, token, (chosen) => updateCondition({ token: chosen, operator: getDefaultOperator(chosen), values: [] }, 0)),
      createSelect("Test", operators.map(({ id, label, dateLabel }) => [id, (type === "date" && dateLabel) || label]), operator, (chosen) => updateCondition({ operator: chosen }, 1)),
      createElement("div", { className: "values" }, ...inputs),
      createElement("button", { type: "button", className: "button", ariaLabel: "Remove this condition", onclick: removeCondition }, "×"),
    );
  }

  function focusRow(rowIndex, controlIndex) {
    rows.querySelectorAll(".condition")[rowIndex].querySelectorAll("select, input, button")[controlIndex].focus();
  }

  function renderRows() {
    presets.hidden = !model;
    if (!model) return rows.replaceChildren(createElement("small", {}, "This rule can be edited only as text."));
    const joiners = [["AND", "All of these must hold"], ["OR", "Any of these must hold"]];
    const joinerSelect = createSelect("Conditions", joiners, model.joiner, (joiner) => (model.joiner = joiner));
    rows.replaceChildren(...(model.conditions.length > 1 ? [joinerSelect] : []), ...model.conditions.map(createRow));
  }

  function readText() {
    model = parseConditions(textarea.value);
    details.open ||= !model;
    renderRows();
  }

  for (const { label, pattern, type, operator, values = [] } of PRESETS) {
    const candidates = [...attributes.values()].filter((each) => each.type === type && pattern.test(each.name));
    const token = candidates.toSorted((a, b) => a.name.length - b.name.length)[0]?.token;
    const addCondition = () => {
      const rowCount = model.conditions.push({ token, operator: operator ?? getDefaultOperator(token), values: [...values] });
      renderRows();
      focusRow(rowCount - 1, label === "Other" ? 0 : 2);
      rows.dispatchEvent(new Event("input", { bubbles: true }));
    };
    if (token) presets.append(createElement("button", { type: "button", onclick: addCondition }, `+ ${label}`));
  }
  rows.addEventListener("input", () => (textarea.value = formatConditions(model.conditions, model.joiner)));
  textarea.addEventListener("input", readText);
  attachSuggestions(textarea, attributes);
  readText();
}
