"""JRT and Based."""
