"""`python -m forge_lab`, which is the `forge-lab` command."""

import os
import sys

# Python puts the current folder first, and it may be a run that holds someone else's torch.py.
if os.path.realpath(sys.path[0]) == os.path.realpath(".") and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

from forge_lab.cli import main

sys.exit(main())
