"""Train, or continue run.dir. Try: python train.py --help"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "src"))  # this checkout's code, even if another is installed

from trainkeel.cli import train  # noqa: E402

if __name__ == "__main__":
    sys.exit(train(sys.argv[1:], [sys.executable, sys.argv[0]], ROOT / "conf"))
