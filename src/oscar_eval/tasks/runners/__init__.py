"""Three ways to get replies: a server that is running, an SGLang or vLLM server for each method, or this process."""
