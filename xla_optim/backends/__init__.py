"""The ways to run a program. None of them knows which optimizer it came from, `aten` aside."""
