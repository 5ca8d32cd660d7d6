"""On PYTHONPATH, this changes the addresses that the launcher gives each service."""

import json
import os

os.environ.update(json.loads(os.environ["TEST_DETOURS"]).get(os.environ.get("RLFLEET_NAME"), {}))
