"""`python -m warpgemm`."""

import sys

from warpgemm._cli.main import main

sys.exit(main())
