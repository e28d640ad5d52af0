"""`python -m thor_trt` is the `thor-trt` command."""

import sys

from thor_trt.cli import main

if __name__ == "__main__":
    sys.exit(main())
