"""Many runs: starting them with `sweep`, and judging them with `compare`."""
