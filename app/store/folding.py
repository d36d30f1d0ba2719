"""Text normalization for title search. A change here needs a migration of `folded_title`."""

from unicodedata import normalize

_ACCENTS = range(0x300, 0x370)
_TRANSLATION_TABLE = str.maketrans(
    dict.fromkeys("'`\u00b4\u02bc\u2018\u2019\u2032\u00ad\u200b\ufeff")  # apostrophes, invisibles
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | {"\u0131": "i"}  # Turkish has it as the lower case of I.
) | dict.fromkeys(_ACCENTS)


def fold(text: str) -> str:
    """Normalize case, accents, apostrophes, quotes and dashes."""
    return (
        normalize("NFKD", text.translate(_TRANSLATION_TABLE))
        .casefold()
        .translate(_TRANSLATION_TABLE)
    )
