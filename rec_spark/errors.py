"""The error that users see, the wording shared by its messages, and the removal of secrets from them."""

import re
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote

_MASK = "***"
_SCHEME = r"[A-Za-z][\w+]{0,30}://"
_WHOLE_URL = re.compile(rf"(?P<scheme>{_SCHEME})(?P<address>.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(rf"""(?P<url>{_SCHEME}\S*?)(?=[.,:;'")\]}}>]*(?:\s|$))""")
# A password may hold any character, so the login reaches to the last `@`.
_LOGIN = re.compile(r"[^/?#:]*:(?P<password>.*)@", re.DOTALL)
# These start like a login, but are surely a host and its port.
_HOST_AND_PORT = re.compile(r"(localhost|[\w-]+(\.[\w-]+){2,}|\[[\da-fA-F:]+\]):\d+[/?]")
_PARAMETERS = re.compile(r"[?;][\w.%-]+=.*", re.DOTALL)
# HTTP clients also report a request by its path alone.
_QUERY_OF_PATH = re.compile(r"""(?<=[\w/])\?[\w.%-]+=\S*?(?=[.,:;'")\]}>]*(?:\s|$))""")
_URL_DELIMITERS = re.compile(r"[\s/?#@]")

_malformed_passwords: set[str] = set()


class RecSparkError(ValueError):
    """A fault in the configuration, the data or the environment. Its message says how to mend it.

    Passwords and tokens are removed from the message, and from the errors that led to it, which a traceback shows.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        visited: set[int] = set()
        _redact_error(self, visited)
        _redact_error(sys.exception(), visited)


def without_secrets(text: str) -> str:
    """A URL less its login and its parameters, or any other text with that done to each URL in it.

    A user name that stands alone is kept, as in `abfss://container@account`, except over HTTP, where it is a token.
    """
    url = _WHOLE_URL.fullmatch(text)
    if url is None:
        return _URL_IN_TEXT.sub(lambda match: without_secrets(match["url"]), text)
    scheme, address = url.groups()
    if login := _login_in(address):
        if _PARAMETERS.search(login[0]):
            # The `@` may end a password or lie within a token, so neither side of it can be shown.
            return scheme + _MASK
        address = address[login.end() :]
    if "http" in scheme.lower():
        address = re.sub(r"^[^/]*@", "", re.split("[?#]", address)[0])
    # In other URLs a `?` with no key after it is a glob.
    return scheme + without_secrets(_PARAMETERS.sub("", address))


def settings_without_secrets(value: Any) -> Any:
    """The value, with `without_secrets` applied to all the text in it at any depth."""
    if isinstance(value, Mapping):
        return {key: settings_without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [settings_without_secrets(item) for item in value]
    if isinstance(value, tuple):
        return tuple(settings_without_secrets(item) for item in value)
    return without_secrets(value) if isinstance(value, str) else value


def redacted(message: str) -> str:
    """A message or a log as it may be shown, though it may quote what another library said."""
    message = _URL_IN_TEXT.sub(lambda match: without_secrets(match["url"]), message)
    for password in sorted(_malformed_passwords, key=len, reverse=True):
        message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(password)}(?![A-Za-z0-9])", _MASK, message)
    return _QUERY_OF_PATH.sub("", message)


def password_in(url: str) -> str | None:
    match = _WHOLE_URL.fullmatch(url)
    login = _login_in(match["address"]) if match else None
    return login["password"] if login else None


def remember_passwords(value: Any) -> None:
    """Have `redacted` mask the passwords of these settings' URLs that are not percent-encoded.

    Libraries cut such a URL in the wrong place, and then report a piece of the password as a host or a port.
    """
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            remember_passwords(item)
    elif isinstance(value, str) and (password := password_in(value)) and _URL_DELIMITERS.search(password):
        # To mask a very short piece would spoil other words and numbers.
        pieces = [piece for piece in _URL_DELIMITERS.split(password) if len(piece) > 3]
        _malformed_passwords.update([password, quote(password), *pieces])


def _login_in(address: str) -> re.Match[str] | None:
    return None if _HOST_AND_PORT.match(address) else _LOGIN.match(address)


def _redact_error(error: object, visited: set[int]) -> None:
    if not isinstance(error, BaseException) or id(error) in visited:
        return
    visited.add(id(error))
    error.args = tuple(redacted(argument) if isinstance(argument, str) else argument for argument in error.args)
    if isinstance(error, OSError) and isinstance(error.filename, str):
        error.filename = redacted(error.filename)
    for cause in (error.__cause__, error.__context__, *error.args):
        _redact_error(cause, visited)


def suggestion(name: str, valid: Iterable[str]) -> str:
    """` Did you mean 'x'?` for the valid name nearest to `name`, or nothing where none is near."""
    by_folded = {option.casefold(): option for option in valid}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[str], *, most: int = 20) -> str:
    """The names, comma-separated and cut short, for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
