"""Chats: templates, tool calls, and the grammars that hold an answer to JSON."""
