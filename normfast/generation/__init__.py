"""The public `generate`, `patch` and `explain`, and generating from text and chats."""
