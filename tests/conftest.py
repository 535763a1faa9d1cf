"""A shell ignores Ctrl-C in its background jobs, and the commands under test would inherit that."""

import signal

signal.signal(signal.SIGINT, signal.default_int_handler)
