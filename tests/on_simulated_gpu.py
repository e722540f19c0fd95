"""`python -m tests.on_simulated_gpu CARD COMMAND ...` is `tapjepa` on a simulated H100 or T4."""

import sys

from tapjepa.commands.cli import main
from tests import simulated_gpu

if __name__ == "__main__":
    with simulated_gpu.simulated_gpu(getattr(simulated_gpu, sys.argv.pop(1))):
        main()
