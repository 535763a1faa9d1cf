"""Fuzz the script parser: `python fuzz/script.py -max_total_time=60`, after `pip install atheris`.

A script is either refused with a ProgramError, or prints back exactly and can be evaluated.
"""

import contextlib
import math
import random
import re
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tilewright.ir"]):
    import tilewright.ir.script

import tilewright as tw

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from ir import samples

SEEDS = [*samples.PLAIN.values(), *samples.FORMS.values(), samples.MODULE, samples.OLD_SPELLING]
SEEDS += [
    samples.scheduled(tw.parse(text), random.Random(n)).script()
    for n, text in enumerate([*samples.PLAIN.values()] * 4)
]
TOKEN = re.compile(r'"[^"\n]*"|[\w.]+|\s+|.')
WORDS = sorted({word for text in SEEDS for word in TOKEN.findall(text)})
WORDS += [
    "None",
    "True",
    "1e999",
    "-1",
    "2**40",
    "()",
    "[]",
    "{}",
    '""',
    "**",
    "<<",
    "&",
    "~",
    "not ",
    "lambda: 0",
]
WORDS += [f"T.{name}" for name in tilewright.ir.script.arithmetic.FUNCTIONS]
COUNTS = {"accepted": 0, "refused": 0}


def kind(token):
    return (
        "number"
        if token[0].isdigit()
        else "call"
        if token[:2] == "T."
        else token[0].isalpha() or token[0] == '"'
    )


def mutate(data, max_size, seed):
    """Mostly swap whole tokens and lines, since few changes of single bytes leave valid Python."""
    rng = random.Random(seed)
    if rng.random() < 0.1:
        return atheris.Mutate(data, max_size)
    text = rng.choice(SEEDS) if len(data) < 60 or rng.random() < 0.4 else data.decode(errors="replace")
    parts = text.splitlines(keepends=True) if rng.random() < 0.2 else TOKEN.findall(text)
    at = rng.choice([n for n, part in enumerate(parts) if part.strip()] or [0])
    like = kind(parts[at])
    alike = [word for word in rng.choices(rng.choice((WORDS, parts)), k=30) if kind(word) == like] or WORDS
    parts[at] = rng.choice(parts if parts[at].endswith("\n") else alike if rng.random() < 0.7 else WORDS)
    return "".join(parts).encode()[:max_size]


def check(data):
    try:
        program = tw.parse(data.decode(errors="replace"))
    except tw.ProgramError:
        COUNTS["refused"] += 1
        return
    COUNTS["accepted"] += 1
    if COUNTS["accepted"] % 200 == 0:
        print(COUNTS, file=sys.stderr)
    text = program.script()
    assert tw.parse(text).script() == text
    if isinstance(program, tw.PrimFunc):
        work = sum(math.prod(axis.extent for axis in b.definition.axes) for b in program.blocks.values())
        if work + sum(p.size for p in program.params) < 100_000:
            with contextlib.suppress(IndexError):
                tw.reference(program, *samples.inputs(program))


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-len_control=0", *sys.argv[1:]], check, custom_mutator=mutate)
    atheris.Fuzz()
