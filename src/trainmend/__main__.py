import sys

from trainmend.cli import main

sys.exit(main())
