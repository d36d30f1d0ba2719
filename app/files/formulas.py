"""Which text a spreadsheet would run as a formula. It needs no pyarrow, so API workers use it."""

import re

# The empty string is escaped too, to distinguish it from null.
NEEDS_ESCAPE = r"^(\s*[=+\-@]|[\t\r\n]|$)"


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if it is formula-like."""
    return f"'{text}" if text and re.match(NEEDS_ESCAPE, text) else text
