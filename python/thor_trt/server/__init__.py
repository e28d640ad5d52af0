"""A language model behind OpenAI's HTTP API. All that is not HTTP is in `thor_trt.chat`."""
