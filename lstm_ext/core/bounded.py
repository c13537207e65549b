"""A cache whose keys may never repeat, as when sizes vary or a dropout rate follows a schedule."""

from typing import Any, TypeVar

_Value = TypeVar("_Value")
_MOST_ENTRIES = 1024


def remember(cache: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    """A full cache starts again, which keeps its lookups those of a plain dict."""
    if len(cache) >= _MOST_ENTRIES:
        cache.clear()
    cache[key] = value
    return value
