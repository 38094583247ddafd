"""`save`, `load`, and the formats that they write and read."""
