// Converts between a filter's text and the rule builder's conditions: { token, operator, values }.
// `token` is an attribute as a filter spells it, and each of `values` is a literal.

export const NAME = "`[^`]+`|[\\p{L}_][\\p{L}\\p{N}_.-]*";
const TEXT = "'(?:[^']|'')*'";
const NUMBER = "-?(?:\\d+\\.?\\d*|\\.\\d+)(?![\\w.])";
const LITERAL = `${TEXT}|${NUMBER}`;

// In a template, @ is the attribute, ? is one value and * is several. The first that fits is used.
export const OPERATORS = [
  { id: "between", label: "is between", types: ["number", "date"], templates: ["@ BETWEEN ? AND ?"] },
  { id: "in", label: "is", types: ["text", "number"], templates: ["@ = ?", "@ IN (*)"] },
  { id: "not-in", label: "is not", types: ["text", "number"], templates: ["NOT @ = ?", "NOT @ IN (*)"] },
  { id: "other", label: "is set, and is not", types: ["text", "number"], templates: ["@ != ?", "@ NOT IN (*)"] },
  { id: "contains", label: "contains", types: ["text"], templates: ["@ CONTAINS ?"] },
  { id: "lacks", label: "does not contain", types: ["text"], templates: ["NOT @ CONTAINS ?"] },
  { id: "min", label: "is at least", dateLabel: "is on or after", types: ["number", "date"], templates: ["@ >= ?"] },
  { id: "max", label: "is at most", dateLabel: "is up to", types: ["number"], templates: ["@ <= ?"] },
  { id: "above", label: "is more than", dateLabel: "is after", types: ["number"], templates: ["@ > ?"] },
  { id: "below", label: "is less than", dateLabel: "is before", types: ["number", "date"], templates: ["@ < ?"] },
  { id: "past", label: "has passed", types: ["date"], templates: ["@ <= now"] },
  { id: "future", label: "is still to come", types: ["date"], templates: ["@ > now"] },
  { id: "true", label: "is yes", types: ["boolean"], templates: ["@ = true"] },
  { id: "false", label: "is no", types: ["boolean"], templates: ["@ = false"] },
];

export const getOperator = (id) => OPERATORS.find((operator) => operator.id === id);
export const countValues = ({ templates }) => (templates.length > 1 ? Infinity : templates[0].split("?").length - 1);
export const formatLiteral = (value) => (typeof value === "string" ? `'${value.replaceAll("'", "''")}'` : String(value));
export const parseLiteral = (literal) => (literal.startsWith("'") ? literal.slice(1, -1).replaceAll("''", "'") : literal);

function compileTemplate(template) {
  const fragments = { "@": `(${NAME})`, "?": `(${LITERAL})`, "(*)": `\\(\\s*((?:${LITERAL})(?:\\s*,\\s*(?:${LITERAL}))*)\\s*\\)` };
  const compileWord = (word) => fragments[word] ?? (/\w/.test(word) ? `\\b${word}(?![\\w.-])` : word);
  return new RegExp(`^\\s*${template.split(" ").map(compileWord).join("\\s*")}\\s*(?:(and|or)\\s+(?=\\S)|$)`, "iu");
}

const PATTERNS = OPERATORS.flatMap(({ id, templates }) => templates.map((template) => [id, compileTemplate(template)]));

/** Returns the conditions of `text` and their joiner, or null if it needs more than the builder has. */
export function parseConditions(text) {
  const [conditions, joiners] = [[], new Set()];
  for (let rest = text.trim(); rest; ) {
    const [operator, pattern] = PATTERNS.find(([, candidate]) => candidate.test(rest)) ?? [];
    if (!operator) return null;
    const [clause, token, ...operands] = rest.match(pattern);
    const joiner = operands.pop();
    if (joiner) joiners.add(joiner.toUpperCase());
    conditions.push({ token, operator, values: operands.join(",").match(new RegExp(LITERAL, "g")) ?? [] });
    rest = rest.slice(clause.length);
  }
  return joiners.size > 1 ? null : { conditions, joiner: [...joiners][0] ?? "AND" };
}

function formatCondition({ token, operator, values }) {
  const given = values.filter(Boolean);
  // A range with one end is open at the other.
  if (operator === "between" && given.length === 1) operator = values[0] ? "min" : "max";
  const { templates } = getOperator(operator);
  if (!given.length && templates[0].includes("?")) return "";
  return templates.at(given.length > 1 ? -1 : 0).replace(/[@?*]/g, (mark) => (mark === "@" ? token : mark === "?" ? given.shift() : given.join(", ")));
}

/** Returns the text of `conditions`, without those that have no value yet. */
export const formatConditions = (conditions, joiner) => conditions.map(formatCondition).filter(Boolean).join(` ${joiner} `);
