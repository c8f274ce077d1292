import sys

from faltung.cli import main

sys.exit(main())
