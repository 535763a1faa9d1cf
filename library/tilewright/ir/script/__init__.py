"""TVMScript text: read through Python's syntax tree and never executed, and printed so that it reads back."""

from tilewright.ir.script.parser import parse
from tilewright.ir.script.printer import print_func, print_module

__all__ = ["parse", "print_func", "print_module"]
