"""Fails if the README's examples compile anything: `python -I tests/installed.py`.

It is for an installed package, so `make test-install` and `make test-wheel` run it, not pytest.
"""

import os
import re
import tempfile
from pathlib import Path

if __name__ == "__main__":
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        from numba.core import event

        import fastproto

        assert "site-packages" in fastproto.__file__, "This is not an installed package."
        fastproto.show_config()
        with event.install_recorder("numba:compile") as compiled:
            exec("\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)), {})
        cached = [path.name for path in Path(cache).rglob("*.kernel")]
    assert not (cached or compiled.buffer), f"The README's examples compiled {cached}."
    print("The README's examples ran, and compiled nothing.")
