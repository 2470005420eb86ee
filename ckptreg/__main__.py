"""``python -m ckptreg``."""

import sys

from ckptreg._cli import main

if __name__ == "__main__":
    sys.exit(main())
