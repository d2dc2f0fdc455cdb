"""Everything that both compiles and runs: programs, the self-test, measurement and tuning."""
