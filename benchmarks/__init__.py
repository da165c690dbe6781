"""Speed, memory and endurance runs. `python -m benchmarks` runs the comparisons."""
