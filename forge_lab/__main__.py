import sys

from forge_lab.cli import main

sys.exit(main())
