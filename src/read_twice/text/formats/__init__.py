"""The text of each format of file. The libraries are given bytes, so they open no other file or address."""
