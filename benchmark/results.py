"""Where measurements are kept, and in what form."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmark" / "results"
SCRIPTS = {"quantile": "distppo_quantile", "categorical": "distppo_categorical", "modes": "recurrent_ppo_modes"}


def save(path: Path, result: Any) -> None:
    """Write JSON with six significant digits, whole or not at all."""
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(rounded) + "\n")
    partial.replace(path)


def load(name: str) -> Any:
    return json.loads((RESULTS / name).read_text())
