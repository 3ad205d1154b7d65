"""What the simulated card can count, hold up or break. `make test-card` runs these."""
