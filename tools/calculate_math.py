"""Arithmetic on the syntax tree. Nothing is passed to `eval`, and no result can grow large enough to hang."""

import ast
import math
import operator
import unicodedata
from collections.abc import Callable
from typing import Any

MAX_CHARS = 1000
MAX_BITS = 4096
SIGNS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "²": "**2", "³": "**3", "π": "pi"})


def _divide(a: float, b: float) -> float:
    return a // b if isinstance(a, int) and isinstance(b, int) and b and a % b == 0 else a / b


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_BITS:
        raise OverflowError
    return base**exponent


def _sqrt(x: float) -> float:
    return math.isqrt(x) if isinstance(x, int) and x >= 0 and math.isqrt(x) ** 2 == x else math.sqrt(x)


def _round(x: float, digits: int = 0) -> float:
    if abs(digits) > MAX_BITS:
        raise OverflowError
    return round(x, digits)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": _sqrt, "pow": _power, "round": _round, "abs": abs}
FUNCTIONS |= {"min": min, "max": max}
FUNCTIONS |= {
    name: getattr(math, name) for name in ("sin", "cos", "tan", "log", "log2", "log10", "exp", "floor", "ceil")
}
CONSTANTS = {"pi": math.pi, "e": math.e}


def _evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Name(name) | ast.Attribute(ast.Name("math"), name) if name in CONSTANTS:
            value = CONSTANTS[name]
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math"), name), arguments, []) if name in FUNCTIONS:
            value = FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError("not an arithmetic expression")
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if value.bit_length() > MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError
    return value


def calculate_math(expression: str) -> dict[str, float]:
    if len(expression) > MAX_CHARS:
        raise ValueError(f"the expression has more than {MAX_CHARS} characters")
    try:
        text = unicodedata.normalize("NFKC", expression.translate(SIGNS)).translate(SIGNS)
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("not an arithmetic expression") from None
    except OverflowError:
        raise ValueError("the result is too large") from None
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # so that 0.1 + 0.2 is 0.3
        value = int(value) if value.is_integer() and abs(value) < 1e15 else value
    return {"result": value}
