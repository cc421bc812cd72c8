"""The same as `layerzoo train`. Try `python train.py --help`.

This is a @hydra.main application; tab completion looks for those words here.
"""

import sys

from layerzoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
