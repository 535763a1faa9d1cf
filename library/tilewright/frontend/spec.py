"""Catalogue operators written as text, such as `conv2d:h=14,ci=256,co=256,kernel=3x3,padding=1`."""

from __future__ import annotations

import inspect
import re
from typing import Any

from tilewright.errors import ProgramError, unknown
from tilewright.frontend.catalogue import OPERATORS
from tilewright.frontend.tensor import identifier
from tilewright.ir.program import PrimFunc

MAX_LENGTH = 1000
_WORDS = {"true": True, "false": False, "none": None}


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """The operator's name and its arguments, in the order of its signature."""
    if len(spec) > MAX_LENGTH:
        raise ProgramError(f"an operator's spec has at most {MAX_LENGTH} characters, not {len(spec)}")
    name, _, rest = (part.strip() for part in spec.partition(":"))
    if (name := name.lower()) not in OPERATORS:
        raise ProgramError(unknown("operator", name, OPERATORS))
    known = list(inspect.signature(OPERATORS[name]).parameters)
    arguments: dict[str, Any] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals or not text:
            raise ProgramError(f"{name}: write {item.strip()!r} as name=value, and several numbers as 3x3")
        if (key := key.lower()) not in known:
            raise ProgramError(unknown(f"{name} argument", key, known))
        if key in arguments:
            raise ProgramError(f"{name}: {key} is given twice")
        arguments[key] = text if key in ("src", "dst") else _value(text.lower())
    return name, {key: arguments[key] for key in known if key in arguments}


def _value(text: str) -> Any:
    if re.fullmatch(r"-?[0-9]+(x-?[0-9]+)*", text):
        return tuple(map(int, text.split("x"))) if "x" in text else int(text)
    try:
        return float(text)
    except ValueError:
        return _WORDS.get(text, text)


def from_spec(spec: str) -> PrimFunc:
    """The function of `tw.ops` that `spec` describes."""
    name, arguments = parse_spec(spec)
    return OPERATORS[name](**arguments)


def workload_name(workload: str | PrimFunc) -> str:
    """A name that is safe as a file's or a C symbol's: `matmul_m64_n32_k16` for a spec.

    A function is called after itself, or its last output, and that output's shape: `matmul_64x32`.
    """
    if isinstance(workload, PrimFunc):
        result = (workload.outputs or workload.params)[-1]
        stem = result.name if workload.name == "main" else workload.name
        return identifier(f"{stem}_{'x'.join(map(str, result.shape))}")
    name, arguments = parse_spec(workload)
    words = [name]
    for key, value in arguments.items():
        if value is None or isinstance(value, bool):
            words.append(key if value else f"no_{key}")
        elif isinstance(value, str):
            words.append(value if key in ("dtype", "activation", "layout", "op") else f"{key}_{value}")
        else:
            words.append(
                key + "x".join(map(str, value if isinstance(value, tuple) else [value])).replace("-", "m")
            )
    return identifier("_".join(words))
