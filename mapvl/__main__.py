"""`python -m mapvl`."""

from mapvl.cli import main

main()
