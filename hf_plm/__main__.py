import sys

from hf_plm.cli import main

sys.exit(main())
