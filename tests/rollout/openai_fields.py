"""A harmless value for each parameter that the `openai` package has."""

SHARED = {
    "model": "etude",
    "frequency_penalty": 0,
    "logit_bias": {},
    "max_tokens": 4,
    "n": 1,
    "presence_penalty": 0,
    "seed": 1,
    "stop": ["never"],
    "stream": False,
    "stream_options": {"include_usage": True, "include_obfuscation": False},
    "temperature": 1,
    "top_p": 1,
    "user": "someone",
}
TEXT = SHARED | {"prompt": "Hello", "best_of": 1, "echo": False, "logprobs": None, "suffix": ""}
CHAT = SHARED | {
    "messages": [{"role": "user", "content": "Hello"}],
    "function_call": "none",
    "functions": [],
    "logprobs": False,
    "max_completion_tokens": 4,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "service_tier": "flex",
    "store": True,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "verbosity": "medium",
}
CHAT_REFUSED = {"audio", "moderation", "reasoning_effort", "web_search_options"}
"""Any value of these asks for another reply."""


def parameters_of(module):
    return module.CompletionCreateParamsBase.__annotations__.keys() | {"stream"}
