"""OpenAI's APIs, which many other servers also speak."""
