"""`python -m warpgemm`."""

import sys

from warpgemm._cli.demo import main

sys.exit(main())
