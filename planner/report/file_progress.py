"""Progress through a large file."""

import sys
from pathlib import Path


def show_progress(path: Path, done_bytes: int, total_bytes: int) -> None:
    print(f"reading {path}: {done_bytes / max(1, total_bytes):.0%} of {total_bytes / 2**20:,.0f} MiB", file=sys.stderr)
