"""`python -m autolayout` is the `autolayout` command."""

import sys

from autolayout.cli import main

if __name__ == "__main__":
    sys.exit(main())
