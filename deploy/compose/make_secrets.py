"""Make the run's token and passwords on first start, and leave them alone afterwards."""

import secrets
from pathlib import Path

for name in ("token", "redis-password", "grafana-password"):
    path = Path("/secrets", name)
    if not path.exists():
        partial = path.with_suffix(".partial")
        partial.write_text(secrets.token_hex(24))
        # Redis and Grafana run as other users. Only this project's containers mount the volume.
        partial.chmod(0o644)
        partial.replace(path)
