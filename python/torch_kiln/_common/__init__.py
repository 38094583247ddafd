"""Settings, `Input`, `Device` and the other small types that every stage uses."""
