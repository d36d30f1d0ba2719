"""The language of filters, from text to a tree of conditions."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args

MAX_LENGTH = 4000
MAX_DEPTH = 16
MAX_COMPARISONS = 50
NOW = "now"

Value = float | str | bool

_TEXT = r"'(?:[^']|'')*'" + r'|"(?:[^"]|"")*"'
_NUMBER = r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.-])"
_NAME = r"[^\W\d][\w.-]*|`[^`]+`"
_WORDS = re.compile(f"{_TEXT}|{_NAME}|({_NUMBER})")
_GRAMMAR = rf"""
    ?any: all (_OR all)*
    ?all: term (_AND term)*
    ?term: _NOT term -> negation
         | "(" any ")"
         | (NAME | variable) OPERATOR operand -> comparison
         | (constant | variable) OPERATOR NAME -> mirrored
         | constant OPERATOR variable -> mirrored
         | (NAME | variable) _IN operands -> membership
         | (NAME | variable) _NOT _IN operands -> exclusion
         | (NAME | variable) _CONTAINS operand -> containment
         | (NAME | variable) _NOT _CONTAINS operand -> negated_containment
         | NAME _BETWEEN operand _AND operand -> interval
         | NAME _NOT _BETWEEN operand _AND operand -> negated_interval
         | variable _BETWEEN bound _AND bound -> interval
         | variable _NOT _BETWEEN bound _AND bound -> negated_interval
    operands: "(" operand ("," operand)* ")" | of_item
    ?bound: operand | NAME
    ?operand: constant | variable
    ?constant: literal | BOOLEAN -> boolean | of_item
    of_item: ITEM NAME ["*" NUMBER]
    variable: SCOPE NAME ["*" NUMBER] | _NOW -> current_time
    literal: NUMBER | TEXT

    _OR.2: /or(?![\w.-])/i
    _AND.2: /and(?![\w.-])/i
    _NOT.2: /not(?![\w.-])/i
    _IN.2: /in(?![\w.-])/i
    _CONTAINS.2: /contains(?![\w.-])/i
    _BETWEEN.2: /between(?![\w.-])/i
    _NOW.2: /now(?![\w.-])/i
    BOOLEAN.2: /(true|false)(?![\w.-])/i
    ITEM.2: "item."
    SCOPE.2: "user." | "context."
    OPERATOR: /<=|>=|!=|<>|==|[<>=]/
    NAME: /{_NAME}/
    NUMBER: /{_NUMBER}/
    TEXT: /{_TEXT}/
    %ignore /\s+/
"""
_SPELLINGS = {"==": "=", "<>": "!="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
# What to ask for, by the first of these that the parser would have taken.
_EXPECTED = {
    "_IN": "one of = != < <= > >= IN CONTAINS BETWEEN",
    "OPERATOR": "one of = != < <= > >=",
    "NAME": "an attribute",
    "TEXT": "a number, true, false, or text in quotes",
    "NUMBER": "a number",
    "LPAR": "values in brackets",
    "COMMA": "a comma or a closing bracket",
    "RPAR": "AND, OR or a closing bracket",
    "_OR": "AND or OR",
}


class FilterError(ValueError):
    def __init__(self, problem: str, text: str = "", position: int | None = None) -> None:
        if position is not None:
            before, after = text[max(0, position - 30) : position], text[position : position + 20]
            problem += f", at character {position + 1}: {before}▶{after}"
        super().__init__(problem)


class ItemReference(NamedTuple):
    """An attribute of the item that the list is about."""

    attribute: str
    factor: float | None = None


class Variable(NamedTuple):
    """A value of the request: `now`, `user.NAME` or `context.NAME`."""

    name: str
    factor: float | None = None


Operand = Value | ItemReference | Variable


class Comparison(NamedTuple):
    """With several operands, = holds for any of them and != for none. `between` has two."""

    attribute: str | Variable  # With a variable, it holds for all items or for none.
    operator: str  # = != < <= > >= contains between
    operands: tuple[Operand, ...]


class Logic(NamedTuple):
    operator: str  # and, or, not
    terms: tuple[Comparison | Logic, ...]


Condition = Comparison | Logic


class Filter(NamedTuple):
    text: str
    condition: Condition
    attributes: frozenset[str]
    is_about_item: bool
    variables: frozenset[str] = frozenset()

    def error_at(self, name: str, problem: str) -> FilterError:
        """Points at the first use of an attribute, or of `item.`."""
        end = "" if name == "item." else r"(?![\w.-])"
        found = re.finditer(rf"{_TEXT}|(?<![\w-])({re.escape(name)}){end}", self.text)
        return FilterError(problem, self.text, next((m.start() for m in found if m[1]), None))


@lru_cache(256)
def parse_filter(text: str) -> Filter:
    """Raises FilterError, which shows where the error is."""
    if len(text) > MAX_LENGTH:
        raise FilterError(f"a filter may have at most {MAX_LENGTH:,} characters")
    # Parsing takes a quarter as long as a list, and most filters differ only in their numbers.
    numbers: list[float] = []

    def replace_number(word: re.Match[str]) -> str:
        if not word[1]:
            return word[0]
        numbers.append(float(word[1]))
        return f" {len(numbers) - 1} "

    try:
        template = _parse_text(_WORDS.sub(replace_number, text))
    except FilterError:
        return _parse_text(text)  # It fails alike, and points into the user's own text.
    return template._replace(text=text, condition=_restore_numbers(template.condition, numbers))


def join_filters(filters: Sequence[Filter]) -> Filter | None:
    """Return the conjunction of `filters`, or None if there is none. No limit applies to it."""
    if len(filters) < 2:
        return filters[0] if filters else None
    return Filter(
        " AND ".join(f"({each.text})" for each in filters),
        Logic("and", tuple(each.condition for each in filters)),
        frozenset().union(*(each.attributes for each in filters)),
        any(each.is_about_item for each in filters),
        frozenset().union(*(each.variables for each in filters)),
    )


def build_membership_filter(attribute: str, values: Sequence[Value]) -> Filter:
    """Return `attribute IN (values)`. No limit applies to it."""
    text = f"{format_attribute(attribute)} IN ({', '.join(map(format_value, values))})"
    return Filter(text, Comparison(attribute, "=", tuple(values)), frozenset([attribute]), False)


def _restore_numbers(condition: Condition, numbers: list[float]) -> Condition:
    if isinstance(condition, Logic):
        return Logic(
            condition.operator, tuple(_restore_numbers(t, numbers) for t in condition.terms)
        )

    def restore_number(operand: Any) -> Any:
        if isinstance(operand, ItemReference | Variable) and operand.factor is not None:
            return operand._replace(factor=numbers[int(operand.factor)])
        return numbers[int(operand)] if isinstance(operand, float) else operand

    attribute, operator, operands = condition
    return Comparison(restore_number(attribute), operator, tuple(map(restore_number, operands)))


@lru_cache(256)
def _parse_text(text: str) -> Filter:
    try:
        condition: Any = _build_parser().parse(text)
    except UnexpectedInput as error:
        accepted = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
        expected = next((words for kind, words in _EXPECTED.items() if kind in accepted), "AND")
        is_at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        position = len(text) if is_at_end else error.pos_in_stream
        raise FilterError(f"expected {expected}", text, position) from None
    comparisons = list(_iterate_comparisons(condition, 0))
    if len(comparisons) > MAX_COMPARISONS:
        raise FilterError(f"a filter may have at most {MAX_COMPARISONS} comparisons")
    if any(c.attribute == "item_id" and c.operator not in ("=", "!=") for c in comparisons):
        raise FilterError("item_id can be compared only by =, != and IN")
    sides = [each for c in comparisons for each in (c.attribute, *c.operands)]
    of_item = {each.attribute for each in sides if isinstance(each, ItemReference)}
    names = {c.attribute for c in comparisons if isinstance(c.attribute, str)} | of_item
    variables = {each.name for each in sides if isinstance(each, Variable)}
    return Filter(text, condition, frozenset(names), bool(of_item), frozenset(variables))


def format_value(value: Value) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).lower().removesuffix(".0")


def format_attribute(attribute: str) -> str:
    is_word = re.fullmatch(r"(?i:and|or|not|in|true|false|now)|(item|user|context)\..*", attribute)
    return attribute if re.fullmatch(_NAME, attribute) and not is_word else f"`{attribute}`"


def _iterate_comparisons(condition: Condition, depth: int) -> Iterator[Comparison]:
    if depth > MAX_DEPTH:
        raise FilterError(f"a filter may nest AND, OR and NOT at most {MAX_DEPTH} deep")
    if isinstance(condition, Comparison):
        yield condition
    else:
        for term in condition.terms:
            yield from _iterate_comparisons(term, depth + 1)


@v_args(inline=True)
class _ConditionBuilder(Transformer[Token, Condition]):
    def any(self, *terms: Condition) -> Logic:
        return Logic("or", terms)

    def all(self, *terms: Condition) -> Logic:
        return Logic("and", terms)

    def negation(self, term: Condition) -> Logic:
        return Logic("not", (term,))

    def comparison(self, subject: str | Variable, operator: str, *operands: Operand) -> Comparison:
        attribute = subject if isinstance(subject, Variable) else subject.strip("`")
        return Comparison(attribute, _SPELLINGS.get(operator, str(operator)), operands)

    def mirrored(self, operand: Operand, operator: str, subject: str | Variable) -> Comparison:
        return self.comparison(subject, _MIRRORED.get(operator, operator), operand)

    def membership(self, subject: str | Variable, operands: tuple[Operand, ...]) -> Comparison:
        return self.comparison(subject, "=", *operands)

    def exclusion(self, subject: str | Variable, operands: tuple[Operand, ...]) -> Comparison:
        return self.comparison(subject, "!=", *operands)

    def containment(self, subject: str | Variable, operand: Operand) -> Comparison:
        return self.comparison(subject, "contains", operand)

    def negated_containment(self, subject: str | Variable, operand: Operand) -> Logic:
        return self.negation(self.containment(subject, operand))

    def interval(self, subject: str | Variable, low: Operand, high: Operand) -> Condition:
        if not isinstance(subject, Variable):
            return self.comparison(subject, "between", low, high)
        # A bound that is still a token is an attribute, as in `now BETWEEN starts AND ends`.
        return self.all(
            *(
                self.mirrored(subject, operator, bound)
                if isinstance(bound, Token)
                else self.comparison(subject, operator, bound)
                for operator, bound in ((">=", low), ("<=", high))
            )
        )

    def negated_interval(self, subject: str | Variable, low: Operand, high: Operand) -> Logic:
        return self.negation(self.interval(subject, low, high))

    def operands(self, *operands: Operand) -> tuple[Operand, ...]:
        return operands

    def of_item(self, _item: str, name: str, factor: str | None) -> ItemReference:
        return ItemReference(name.strip("`"), float(factor) if factor else None)

    def variable(self, scope: str, name: str, factor: str | None) -> Variable:
        return Variable(scope + name.strip("`"), float(factor) if factor else None)

    def current_time(self) -> Variable:
        return Variable(NOW)

    def boolean(self, word: str) -> bool:
        return word.lower() == "true"

    def literal(self, written: str) -> Value:
        quote = written[0]
        return written[1:-1].replace(2 * quote, quote) if quote in "'\"" else float(written)


@cache
def _build_parser() -> Lark:
    return Lark(_GRAMMAR, start="any", parser="lalr", transformer=_ConditionBuilder())
