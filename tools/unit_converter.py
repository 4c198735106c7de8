"""Lengths, weights and temperatures, to 4 decimals."""

# Name: what it measures, its size in meters, kilograms or Celsius degrees, and its other spellings.
UNITS = {
    "km": ("length", 1000.0, "kms kilometer kilometers kilometre kilometres 公里 千米"),
    "miles": ("length", 1609.344, "mi mile 英里"),
    "meters": ("length", 1.0, "m meter metre metres 米"),
    "feet": ("length", 0.3048, "ft foot 英尺"),
    "cm": ("length", 0.01, "centimeter centimeters centimetre centimetres 厘米"),
    "inches": ("length", 0.0254, "in inch 英寸"),
    "kg": ("weight", 1.0, "kgs kilo kilos kilogram kilograms 公斤 千克"),
    "pounds": ("weight", 0.45359237, "lb lbs pound 磅"),
    "grams": ("weight", 0.001, "g gram 克"),
    "ounces": ("weight", 0.028349523125, "oz ounce 盎司"),
    "celsius": ("temperature", 1.0, "c °c ℃ centigrade 摄氏度 摄氏"),
    "fahrenheit": ("temperature", 5 / 9, "f °f ℉ 华氏度 华氏"),
    "kelvin": ("temperature", 1.0, "k 开尔文"),
}
FREEZING = {"fahrenheit": 32.0, "kelvin": 273.15}
# The rounded factors on which the answers in MiniMind's data rest.
FACTORS = {
    ("km", "miles"): 0.621371,
    ("miles", "km"): 1.60934,
    ("kg", "pounds"): 2.20462,
    ("pounds", "kg"): 0.453592,
    ("meters", "feet"): 3.28084,
    ("feet", "meters"): 0.3048,
}
SPELLINGS = {spelling: name for name, (_, _, others) in UNITS.items() for spelling in [name, *others.split()]}


def _unit(text: str) -> str:
    spelling = text.lower().replace("degrees", "").replace("degree", "").strip()
    if spelling not in SPELLINGS:
        raise ValueError(f"unknown unit {text!r}")
    return SPELLINGS[spelling]


def unit_converter(value: float, from_unit: str, to_unit: str) -> dict[str, float]:
    source, target = _unit(from_unit), _unit(to_unit)
    if UNITS[source][0] != UNITS[target][0]:
        raise ValueError(f"cannot convert {source} to {target}")
    factor = FACTORS.get((source, target), UNITS[source][1] / UNITS[target][1])
    result = round((value - FREEZING.get(source, 0.0)) * factor + FREEZING.get(target, 0.0), 4)
    return {"result": int(result) if result.is_integer() else result}
