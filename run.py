"""The command line from a checkout. With no arguments it runs the quickstart."""

import sys

from memspan.cli.process import run_process

if __name__ == "__main__":
    run_process(sys.argv[1:] or ["run", "quickstart"])
