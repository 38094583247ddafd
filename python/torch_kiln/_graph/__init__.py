"""The captured graph of ATen calls, and questions about its nodes."""
