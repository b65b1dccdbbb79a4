"""One small reader per outside format, each yielding `Record`s."""
