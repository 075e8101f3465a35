"""The ways to write a time, as regular expressions whose groups are named after its fields."""

import re
from functools import cache

from rec_spark.errors import RecSparkError

_ZONE = r"(?P<zone>Z|(?:UTC|GMT|UT)?[-+]\d\d?(?::?\d\d)?|[A-Z]{3,4}|[A-Z]+/[\w/+-]+)"
_CLOCK = (
    r"(?:[ T,]+(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d*))?)?)?"
    rf" ?(?P<half>[AP]M)? ?{_ZONE}?)?"
)
_YEAR, _MONTH, _DAY, _NAME = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)", r"(?P<name>[A-Z]{3,9})\.?"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_WEEK, _WEEKDAY = r"(?:W|WEEK )(?P<week>\d\d?)", r"(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"

ISO = rf"{_YEAR}(?:-{_MONTH}(?:-{_DAY}{_CLOCK})?)?"
SPELLED = (
    ISO,
    rf"{_YEAR}[/.]{_MONTH}[/.]{_DAY}{_CLOCK}",
    rf"{_DAY}\.{_MONTH}\.{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}{_DAY}\.?[ -]{_NAME}[ -]{_ANY_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}{_NAME} {_DAY},? {_YEAR}{_CLOCK}",
    # The label of a period stands for its first day.
    rf"{_YEAR}[ /-]?Q(?P<quarter>[1-4])",
    rf"Q(?P<quarter>[1-4])[ /'-]*{_ANY_YEAR}",
    rf"(?P<quarter>[1-4])Q[ /'-]*{_ANY_YEAR}",
    rf"{_YEAR}[ /-]?{_WEEK}",
    rf"{_WEEK},?[ /-]{_YEAR}",
    rf"{_YEAR}-{_MONTH}-{_DAY}/\d{{4}}-\d\d-\d\d",
    rf"{_YEAR}(?:[ -]?M|/){_MONTH}",
    rf"{_MONTH}[/-]{_YEAR}",
    rf"{_NAME},?[ /-]{_YEAR}",
    rf"{_YEAR}[ -]{_NAME}",
)
"""The forms that have one reading."""
BY_FIRST_FIELD = {
    "day": rf"{_DAY}[/-]{_MONTH}[/-]{_ANY_YEAR}{_CLOCK}",
    "month": rf"{_MONTH}[/-]{_DAY}[/-]{_ANY_YEAR}{_CLOCK}",
}

_LETTERS_OF_DIRECTIVE = {
    "Y": "yyyy",
    "y": "yy",
    "m": "MM",
    "d": "dd",
    "e": "d",
    "j": "DDD",
    "H": "HH",
    "I": "hh",
    "M": "mm",
    "S": "ss",
    "f": "SSSSSS",
    "p": "a",
    "b": "MMM",
    "B": "MMMM",
    "a": "E",
    "A": "E",
    "z": "X",
    "Z": "z",
    "q": "Q",
    "G": "yyyy",
    "V": "ww",
}
_FIELD_OF_LETTER = {
    "M": "month",
    "L": "month",
    "w": "week",
    "d": "day",
    "H": "hour",
    "h": "hour",
    "K": "hour",
    "m": "minute",
    "s": "second",
}


def patterns_like(text: str) -> tuple[str, str]:
    """Return the patterns of a time such as `01/02/24 5:30 PM`, with its day first and with its month first."""
    for field, letters in (
        (r"^\d+(.)\d+(.)\d{4}", r"d\1M\2yyyy"),
        (r"^\d+(.)\d+(.)\d\d", r"d\1M\2yy"),
        (r"\d+:\d+", "H:mm"),
        (r"(?<=mm):\d+", ":ss"),
        (r"(?<=ss[.,])\d+", "SSS"),
        (r"(?i)H(.*)[AP]M\b", r"h\1a"),
        (r"(Z|[-+][\d:]+|\b[A-Z]{3,4})$", "X"),
    ):
        text = re.sub(field, letters, text, count=1)
    return text, f"M{text[1]}d{text[3:]}"


@cache
def regex_of(pattern: str) -> str:
    """Translate a Spark datetime pattern, or one of `strftime`. A field that repeats gets a number after its name."""
    if "%" in pattern:
        pieces = re.findall(r"%-?.|[^%]+", pattern.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S"))
        tokens = [_LETTERS_OF_DIRECTIVE.get(each[-1], "?") if each[0] == "%" else f"'{each}'" for each in pieces]
    else:
        tokens = [token[0] for token in re.finditer(r"'[^']*'|([A-Za-z])\1*|.", pattern)]
    is_field = [token[0].isalpha() for token in tokens]
    regexes = [
        _regex_of_token(token, is_packed=any(is_field[max(index - 1, 0) : index] + is_field[index + 1 : index + 2]))
        for index, token in enumerate(tokens)
    ]
    if None in regexes or tokens.count("[") != tokens.count("]") or not any(is_field):
        raise RecSparkError(
            f"data.time_format is {pattern!r}, which is neither a Spark pattern, such as 'd/M/yyyy H:mm', nor a "
            "strftime pattern, such as '%d/%m/%Y %H:%M'."
        )
    return "".join(re.sub(r"(?<=\(\?P<)\w+", rf"\g<0>{index}", str(each)) for index, each in enumerate(regexes))


def _regex_of_token(token: str, *, is_packed: bool) -> str | None:
    """A number needs no leading zero, unless it `is_packed` against another field."""
    letter, count = token[0], len(token)
    if letter == "'":
        return re.sub(r"[^\w\s]", r"\\\g<0>", token[1:-1] or "'")
    if letter in "ML" and count > 2:
        return _NAME
    if letter in _FIELD_OF_LETTER:
        return rf"(?P<{_FIELD_OF_LETTER[letter]}>\d\d{'' if is_packed and count > 1 else '?'})"
    if letter in "yu":
        return r"(?P<year>\d\d)" if count == 2 else _YEAR
    if letter in "XxZzVO":
        return _ZONE
    others = {
        "[": "(?:",
        "]": ")?",
        "D": r"(?P<ordinal>\d{1,3})",
        "S": r"(?P<fraction>\d{1,9})",
        "a": "(?P<half>[AP]M)",
        "E": "[A-Z]+",
        "Q": r"Q?0?(?P<quarter>[1-4])",
        "?": None,
    }
    return others.get(letter, None if letter.isalpha() else re.sub(r"[^\w\s]", r"\\\g<0>", token))
