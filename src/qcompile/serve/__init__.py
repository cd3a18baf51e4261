"""An OpenAI-compatible server. docs/serving.md describes it."""
