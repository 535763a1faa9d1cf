"""`python -m tilewright_pipeline` is the `tilewright` command."""

import sys

from tilewright_pipeline.cli import main

sys.exit(main())
