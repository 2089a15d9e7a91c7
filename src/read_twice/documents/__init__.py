"""Selection, the index, and `Reader`: documents that are read once and asked about many times."""
