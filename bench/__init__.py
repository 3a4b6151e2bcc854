"""The benchmark harness: traces, replays, a local control plane and reports."""

import policies  # noqa: F401 - Importing it makes this package's released names work too.
