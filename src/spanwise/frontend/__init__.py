"""Messages and media to token ids; token ids to text, reasoning and tool calls. It has no model, and uses no GPU."""
