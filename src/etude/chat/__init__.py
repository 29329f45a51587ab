"""Between conversations and tokens: chat templates, tokenizers, tools and their parsers."""
