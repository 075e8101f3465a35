"""The error that users see, the wording shared by its messages, and the removal of secrets from them."""

import re
import sys
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote

_MASK = "***"
# Below this, words that only share some letters would pass, as `als` and `lstm` do.
_MIN_SIMILARITY = 0.75
_SCHEME = r"[A-Za-z][\w+]{0,30}://"
_WHOLE_URL = re.compile(rf"(?P<scheme>{_SCHEME})(?P<address>.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(rf"""(?P<url>{_SCHEME}\S*?)(?=[.,:;'")\]}}>]*(?:\s|$))""")
# A password may hold any character, so the login extends to the last `@`.
_LOGIN = re.compile(r"[^/?#:]*:(?P<password>.*)@", re.DOTALL)
# These addresses start like `user:password`, but are certainly `host:port`.
_HOST_AND_PORT = re.compile(r"(localhost|[\w-]+(\.[\w-]+){2,}|\[[\da-fA-F:]+\]):\d+[/?]")
_PARAMETERS = re.compile(r"[?;][\w.%-]+=.*", re.DOTALL)
# HTTP clients also report a request by its path alone.
_QUERY_OF_PATH = re.compile(r"""(?<=[\w/])\?[\w.%-]+=\S*?(?=[.,:;'")\]}>]*(?:\s|$))""")
_URL_DELIMITERS = re.compile(r"[\s/?#@]")

_malformed_passwords: set[str] = set()


class RecSparkError(ValueError):
    """A fault in the configuration, the data or the environment. Its message says how to fix it.

    Passwords and tokens are removed from the message, and from the errors that led to it, which a traceback shows.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        visited: set[int] = set()
        _redact_error(self, visited)
        _redact_error(sys.exc_info()[1], visited)


def without_secrets(text: str) -> str:
    """Remove the login and the query parameters from a URL, or from each URL in any other text.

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
    # Outside HTTP, a `?` with no key after it is a glob character.
    return scheme + without_secrets(_PARAMETERS.sub("", address))


def settings_without_secrets(value: Any) -> Any:
    """Apply `without_secrets` to every string in a nested value."""
    if isinstance(value, Mapping):
        return {key: settings_without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [settings_without_secrets(item) for item in value]
    if isinstance(value, tuple):
        return tuple(settings_without_secrets(item) for item in value)
    return without_secrets(value) if isinstance(value, str) else value


def redacted(message: str) -> str:
    """Remove secrets from a message or a log line, which may quote another library's error."""
    message = _URL_IN_TEXT.sub(lambda match: without_secrets(match["url"]), message)
    for password in sorted(_malformed_passwords, key=len, reverse=True):
        message = re.sub(rf"(?<![A-Za-z0-9]){re.escape(password)}(?![A-Za-z0-9])", _MASK, message)
    return _QUERY_OF_PATH.sub("", message)


def password_in(url: str) -> str | None:
    match = _WHOLE_URL.fullmatch(url)
    login = _login_in(match["address"]) if match else None
    return login["password"] if login else None


def remember_passwords(value: Any) -> None:
    """Make `redacted` mask every URL password in these settings that has a delimiter that is not percent-encoded.

    Libraries split such a URL at the wrong character, and then report a piece of the password as a host or a port.
    """
    if isinstance(value, Mapping):
        remember_passwords(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            remember_passwords(item)
    elif isinstance(value, str) and (password := password_in(value)) and _URL_DELIMITERS.search(password):
        # Masking a very short piece would also mask unrelated words and numbers.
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
    """Return " Did you mean 'x'?" for the valid name closest to `name`, or an empty string if none is close."""
    by_casefolded = {option.casefold(): option for option in valid}
    nearest = get_close_matches(name.casefold(), by_casefolded, n=1, cutoff=_MIN_SIMILARITY)
    if not nearest:
        # The name may be one word of a longer one, as `batch` is of `batch_size`.
        longer = [option for option in by_casefolded if name.casefold() in re.split(r"[\W_]", option)]
        nearest = longer if len(longer) == 1 else []
    return f" Did you mean {by_casefolded[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[str], *, most: int = 20) -> str:
    """Join names with commas for a message, showing no more than `most` of them."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
