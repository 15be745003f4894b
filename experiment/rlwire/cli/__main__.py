"""Entry point of `python -m rlwire.cli`."""

from rlwire.cli import main

main()
