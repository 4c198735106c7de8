"""Countries, states and continents, by which "Paris, France" is one place and "Paris, Rome" two guesses."""

import functools
import re

_PLACE, _STATE, _COUNTRY, _CONTINENT = range(4)

_NAMED_BY_STATE = ("AU", "CA", "US")  # elsewhere, many states have the name of a city
_UNLISTED = {  # the usual names that ISO 3166 lacks
    _STATE: "DC, England, Scotland, Wales, Northern Ireland",
    _COUNTRY: "America, US, USA, Britain, Great Britain, UK, UAE, Russia, Turkey, Holland, Ivory Coast, Korea, Brunei",
    _CONTINENT: "Africa, Antarctica, Asia, Europe, Oceania, North America, South America, Central America",
}


def may_lie_in(place: str, region: str) -> bool:
    """Whether `region` is of a wider kind than `place`. Any unknown name is taken for a town."""
    inner, outer = (_kinds().get(_key(name), [_PLACE]) for name in (place, region))
    return min(inner) < max(outer)


def _key(name: str) -> str:
    return re.sub(r"\W", "", name).casefold()


@functools.cache
def _kinds() -> dict[str, list[int]]:
    """By name. Georgia is of two kinds."""
    import pycountry  # late, since few replies need it

    names = [(name, kind) for kind, listed in _UNLISTED.items() for name in listed.split(", ")]
    for country in pycountry.countries:
        for field in ("name", "common_name", "official_name"):
            names.append((getattr(country, field, country.name).partition(",")[0], _COUNTRY))
    for state in pycountry.subdivisions:
        if state.country_code in _NAMED_BY_STATE:
            names += [(state.name, _STATE), (state.code.partition("-")[2], _STATE)]

    kinds: dict[str, list[int]] = {}
    for name, kind in names:
        kinds.setdefault(_key(name), []).append(kind)
    return kinds
