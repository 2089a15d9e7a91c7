"""Messages, chat templates and tool calls, and the tokenizing that keeps users' text apart from a template's."""
