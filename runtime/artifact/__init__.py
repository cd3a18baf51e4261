"""What an artifact holds, as the compiler writes it and the runtime reads it."""
