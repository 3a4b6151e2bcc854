"""The benchmark harness: traces, replays, a local control plane and reports."""
