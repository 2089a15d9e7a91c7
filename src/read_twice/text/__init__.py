"""Users' files and records, messages, chat templates and `jrt_prompt`."""
