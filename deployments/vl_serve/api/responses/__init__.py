"""OpenAI's Responses API, without state: a request is read as a chat, and its answer is put into items."""
