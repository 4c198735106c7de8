"""Fixed exchange rates. A pair that is not listed is the inverse of one that is, or goes through the yuan."""

RATES = {
    ("USD", "CNY"): 7.21,
    ("EUR", "CNY"): 7.85,
    ("GBP", "CNY"): 9.12,
    ("JPY", "CNY"): 0.048,
    ("AUD", "CNY"): 4.72,
    ("CAD", "CNY"): 5.03,
    ("CHF", "CNY"): 8.17,
    ("INR", "CNY"): 0.083,
    ("USD", "EUR"): 0.92,
    ("USD", "GBP"): 0.79,
    ("CNY", "JPY"): 20.83,
}
NAMES = {
    "USD": ("US dollar", "dollar", "美元", "美金"),
    "CNY": ("Chinese yuan", "yuan", "RMB", "renminbi", "人民币"),
    "EUR": ("euro", "欧元"),
    "GBP": ("British pound", "pound", "pound sterling", "英镑"),
    "JPY": ("Japanese yen", "yen", "日元"),
    "AUD": ("Australian dollar", "澳元"),
    "CAD": ("Canadian dollar", "加元"),
    "CHF": ("Swiss franc", "瑞士法郎"),
    "INR": ("Indian rupee", "印度卢比"),
}
CODES = {name.casefold(): code for code, names in NAMES.items() for name in (code, *names)}


def _code(text: str) -> str:
    if (code := CODES.get(text.strip().casefold().removesuffix("s"))) is None:
        raise ValueError(f"unknown currency {text!r}")
    return code


def _rate(source: str, target: str) -> float:
    if source == target:
        return 1.0
    if (source, target) in RATES:
        return RATES[source, target]
    if (target, source) in RATES:
        return 1 / RATES[target, source]
    return _rate(source, "CNY") * _rate("CNY", target)


def get_exchange_rate(from_currency: str, to_currency: str) -> dict[str, object]:
    source, target = _code(from_currency), _code(to_currency)
    return {"from": source, "to": target, "rate": round(_rate(source, target), 4)}
