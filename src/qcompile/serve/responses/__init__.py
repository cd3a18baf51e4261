"""OpenAI's Responses API, without stored state: each request is answered as a chat."""
