"""Low-rank adapters, as peft holds them, inside our products."""
