"""Published annotations as manifest rows, and detector output as boxes."""
