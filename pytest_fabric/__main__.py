import sys

from pytest_fabric.cli import main

sys.exit(main())
