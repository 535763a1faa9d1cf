"""The register of `tw.ops`, which checks each operator's arguments against its signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.frontend.tensor import Tensor, prim_func
from tilewright.ir import dtypes
from tilewright.ir.program import PrimFunc

Operator = Callable[..., PrimFunc]
Body = Callable[..., list[Tensor | None]]
OPERATORS: dict[str, Operator] = {}
_EXPECTED = {
    "int": "a whole number of at least 1",
    "Sizes": "a whole number, or several",
    "Padding": "a whole number, several, or 'same'",
    "float": "a finite number",
    "bool": "true or false",
    "str": "a name",
}


def operator(body: Body, name: str | None = None, spatial: str = "", **fixed: Any) -> Operator:
    """Register `body`, which returns a function's parameters.

    The letters of `spatial` become arguments that stand for its `size`; each defaults to the one before.
    """
    title = name or body.__name__
    parameters = []
    for p in inspect.signature(body).parameters.values():
        if p.name == "size":
            parameters += [
                p.replace(
                    name=letter, annotation="int | None" if d else "int", default=None if d else p.empty
                )
                for d, letter in enumerate(spatial)
            ]
        elif p.name not in fixed:
            parameters.append(p)
    signature = inspect.Signature(parameters, return_annotation="PrimFunc")

    @functools.wraps(body)
    def make(*args: Any, **given: Any) -> PrimFunc:
        for key in given:
            if key not in signature.parameters:
                raise ProgramError(unknown(f"{title} argument", key, signature.parameters))
        try:
            bound = signature.bind_partial(*args, **given).arguments
        except TypeError as error:
            raise ProgramError(f"{title}: {error}") from None
        if missing := [p.name for p in parameters if p.default is p.empty and p.name not in bound]:
            raise ProgramError(f"{title} needs {', '.join(missing)}")
        try:
            chosen = {key: _checked(signature.parameters[key], value) for key, value in bound.items()}
            size: list[int] = []
            for letter in spatial:
                size.append(chosen.pop(letter, None) or size[-1])
            tensors = body(**chosen, **fixed, **({"size": size} if spatial else {}))
            return prim_func([t for t in tensors if t is not None], title)
        except ProgramError as error:
            raise ProgramError(f"{title}: {error}") from None

    make.__name__ = make.__qualname__ = title
    make.__module__ = "tilewright.frontend.ops"
    make.__signature__ = signature  # type: ignore[attr-defined]
    OPERATORS[title] = make
    return make


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    kind, *optional = parameter.annotation.split(" | ")
    if value is None and optional:
        return None
    if parameter.name.endswith("dtype"):
        return dtypes.checked(value)
    several = value if isinstance(value, tuple | list) else [value]
    whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in several)
    real = isinstance(value, Real) and not isinstance(value, bool)
    match kind:
        case "int" if whole and isinstance(value, Integral) and int(value) >= 1:
            return int(value)
        case "Sizes" | "Padding" if whole:
            return int(value) if isinstance(value, Integral) else tuple(map(int, several))
        case "Padding" if value == "same":
            return value
        case "float" if real and abs(value) < 1e308:
            return float(value)
        case "bool" if value in (True, False):
            return bool(value)
        case "str" if isinstance(value, str):
            return value
    raise ProgramError(f"{parameter.name} must be {_EXPECTED[kind]}, not {value!r}")
