"""Lets ``python -m robustopt`` and ``torchrun -m robustopt`` run the command."""

from robustopt.cli import main

main(prog_name="robustopt")
