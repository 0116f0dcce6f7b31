"""The `verbatim` command."""

import signal
import sys

from verbatim._native import command


def main() -> None:
    # Python's own handler would only set a flag, which nothing reads until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(command(["verbatim", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
