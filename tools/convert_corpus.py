"""The converter as a script: `python tools/convert_corpus.py SOURCE OUT [options]` is `streamload convert`."""

import sys

from streamload.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
