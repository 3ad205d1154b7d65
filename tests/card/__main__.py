"""Runs a Python program on the card: SIMULATED_CARD=90 python -m tests.card .venv/bin/quantwire-server"""

import runpy
import sys

from tests import card

card.install()
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
