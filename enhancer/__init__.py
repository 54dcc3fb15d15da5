"""The prompt enhancer: a chat model rewrites a prompt, and its reply is read as it comes."""
