"""Selection: a question picks which units of a corpus fill a fixed number of slots."""
