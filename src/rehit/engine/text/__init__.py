"""Between text and tokens: the tokenizer, chat templates, tool calls and grammars."""
