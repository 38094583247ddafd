"""What users do with a compiled module: `verify`, `profile`, `refit` and `Debugger`."""
