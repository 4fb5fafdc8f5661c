"""The `hotrow` command. It does not import PyTorch."""

import signal
import sys

from hotrow import _native


def main() -> int:
    # Python's own handler would run only once the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
