"""The plain values that everything else passes around: demands, nodes and placements."""
