import sys

from inductor_safe.cli import main

if __name__ == "__main__":
    sys.exit(main())
