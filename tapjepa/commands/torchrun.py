"""torchrun, as the Makefile calls it: a process's own message is the last thing that is said."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> None:
    """Take torchrun's arguments. Its report is left out, unless a signal ended a process."""
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            sys.exit(f"Error: process {rank} was ended by {failure.signal_name()}.")
        sys.exit(failure.exitcode)


if __name__ == "__main__":
    main()
