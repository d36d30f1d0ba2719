"""The tokens of an item: its content features, its description's words and its id's prefixes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from html import unescape
from itertools import pairwise
from typing import Any

MAX_FEATURES = 64
MAX_DESCRIPTION_WORDS = 100
# An attribute's path repeats the keys of its parents, so a long key is held once for each child.
MAX_PATH_LENGTH = 256
_MAX_CATEGORIES, _MAX_WORDS, _MAX_ID_PREFIXES = 20, 16, 8
_MAX_DESCRIPTION_LENGTH = 2000  # without markup
# Chinese and Japanese have no spaces, so two neighbouring characters stand for a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|([^\W{_UNSPACED}]{{2,30}})")
_SHORT_TEXT = re.compile(r".{1,40}")
# These change by the hour, or name one item alone. No run should follow from them.
_NOT_DESCRIPTIVE = re.compile(
    r"pri[cz]e|cost|discount|sale|stock|invent|quantit|availab|status|deliver|shipping"
    r"|date|_at$|link|url|image",
    re.IGNORECASE,
)
_MARKUP = re.compile(
    r"<!--.*?(-->|\Z)|<(script|style)\b.*?(</\2>|\Z)|<[/!?a-z][^<>]*>|https?://[^\s<>]+"
    r"|&#\d{8,}",  # `unescape` raises ValueError on thousands of digits.
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile(r"\d+")


def extract_content_features(
    title: str | None, categories: Sequence[str], attributes: Mapping[str, Any]
) -> list[str]:
    """An item's categories, short attributes such as brand, and its title's words and pairs."""
    words = extract_words(title or "")[:_MAX_WORDS]
    features = [
        *(f"category:{name}" for name in sorted(set(categories))[:_MAX_CATEGORIES]),
        *(f"word:{word}" for word in words),
        *sorted(set(_extract_short_attributes(attributes))),
        *(f"words:{first} {second}" for first, second in pairwise(words)),
    ]
    return features[:MAX_FEATURES]


def extract_description_words(description: str) -> list[str]:
    """The first distinct words of a text or of HTML, without tags, scripts, styles and URLs."""
    for _ in range(2):  # Product feeds often escape their HTML.
        description = unescape(_MARKUP.sub(" ", description))
    text = " ".join(description.split())[:_MAX_DESCRIPTION_LENGTH]
    return extract_words(text)[:MAX_DESCRIPTION_WORDS]


def extract_id_prefixes(item_id: str) -> list[str]:
    """The longest prefixes of an id, which variants and consecutively numbered items share."""
    # The position at which the first number ends keeps 20 and 200 apart.
    position = number.end() if (number := _NUMBER.search(item_id)) else 0
    lengths = range(len(item_id), 0, -1)[:_MAX_ID_PREFIXES]
    return [f"{position}:{item_id[:length]}" for length in lengths]


def extract_words(text: str) -> list[str]:
    """The distinct words of a text, in lower case and in order."""
    return list(dict.fromkeys(map("".join, _WORD.findall(text.casefold()))))


def _extract_short_attributes(attributes: Mapping[str, Any]) -> Iterator[str]:
    for name, given in attributes.items():
        if len(name) > MAX_PATH_LENGTH:
            continue
        if isinstance(given, str | list) and not _NOT_DESCRIPTIVE.search(name):
            for value in given if isinstance(given, list) else [given]:
                # Text that starts with a digit is mostly an amount or a date.
                if isinstance(value, str) and _SHORT_TEXT.fullmatch(value) and value[0].isalpha():
                    yield f"attribute:{name}={value.casefold()}"
