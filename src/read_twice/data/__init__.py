"""Records, tables, documents and questions, read from users' files."""
