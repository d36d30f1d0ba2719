"""libpq's `options` parameter, which a pooler refuses or ignores at connection startup."""

import re

_ARGUMENT = r"(?:\\.|[^\s\\])"  # one character; a backslash escapes a space
_SETTING = re.compile(rf"(?:-c\s*|--)([\w.-]+)=({_ARGUMENT}*)|{_ARGUMENT}+")


def parse_options(options: str) -> tuple[dict[str, str], str]:
    """Split `options` into run-time settings and other arguments.

    Returns:
        The values of `-c name=value` and `--name=value` by name, and the remaining arguments,
        such as a proxy's `endpoint=ID`, which must still be sent at startup.
    """
    settings, remaining = {}, []
    for match in _SETTING.finditer(options):
        if name := match[1]:
            settings[name.replace("-", "_")] = re.sub(r"\\(.)", r"\1", match[2])
        else:
            remaining.append(match[0])
    return settings, " ".join(remaining)
