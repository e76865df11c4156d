"""`python -m amp_zoo [-m] key=value ...`"""

import sys

from amp_zoo.cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
