"""trainkeel against hand-written loops and other trainers. See docs/performance.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))  # this checkout's code, as in train.py
