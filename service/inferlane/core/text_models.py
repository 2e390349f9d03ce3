"""The tasks of the `transformers` backend, and the names in their requests and responses."""

EMBED, RERANK, CLASSIFY, GENERATE = TASKS = ("embed", "rerank", "classify", "generate")

# Every task but generation batches by rows, and each of its inputs is BYTES [batch, 1].
TEXT, EMBEDDING = "TEXT", "EMBEDDING"
QUERY, DOCUMENT, SCORE = "QUERY", "DOCUMENT", "SCORE"
TEXT_PAIR, LABEL, SCORES = "TEXT_PAIR", "LABEL", "SCORES"
# A request to embed may name one of the model's prompts, or give its own.
PROMPT_NAME, PROMPT = "prompt_name", "prompt"

# Generation has the tensors of Triton's vLLM backend, each of the shape [1].
TEXT_INPUT, STREAM, SAMPLING_PARAMETERS = "text_input", "stream", "sampling_parameters"
TEXT_OUTPUT = "text_output"
APPLY_CHAT_TEMPLATE = "apply_chat_template"  # if true, text_input is a JSON list of messages

# Parameters of the last response. Only generation has the last two.
PROMPT_TOKENS = "prompt_tokens"
COMPLETION_TOKENS, FINISH_REASON = "completion_tokens", "finish_reason"
# Parameters of an error: the input or sampling parameter at fault, and OpenAI's code if it has one.
ERROR_PARAM, ERROR_CODE = "error_param", "error_code"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
