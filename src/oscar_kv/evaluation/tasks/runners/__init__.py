"""Three ways to get replies: a server that is running, an SGLang server for each method, or this process."""
