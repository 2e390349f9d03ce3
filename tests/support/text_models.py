"""Writes tiny transformers models with seeded random weights, so that tests download nothing.

Their tokenizer has one token for each byte, so any text can be read and a character that is not
ASCII takes several tokens.
"""

from pathlib import Path

CONTEXT = 128
HIDDEN = 32
SPECIAL = ["<pad>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def byte_tokenizer(context=CONTEXT, *, is_encoder=True, chat_template=None):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if is_encoder:
        core.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_max_length=context,
        chat_template=chat_template,
    )


def write_model(folder, auto_class, family, tokenizer, **settings):
    """`auto_class` is a name such as "AutoModel", and `family` one such as "bert"."""
    import torch
    import transformers

    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 2 * HIDDEN,
        "max_position_embeddings": tokenizer.model_max_length,
        "initializer_range": 0.3,  # so that answers depend on every token and its place
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **{**sizes, **settings})
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def write_embedder(folder, family="bert", **settings):
    return write_model(folder, "AutoModel", family, byte_tokenizer(), **settings)


def write_classifier(folder, family="bert", labels=("no", "maybe", "yes"), **settings):
    settings["id2label"] = dict(enumerate(labels))
    auto_class = "AutoModelForSequenceClassification"
    return write_model(folder, auto_class, family, byte_tokenizer(), **settings)


def write_reranker(folder, family="bert", **settings):
    return write_classifier(folder, family, labels=["relevant"], **settings)


def write_generator(folder, family="llama", context=CONTEXT, template=CHAT_TEMPLATE, **settings):
    tokenizer = byte_tokenizer(context, is_encoder=False, chat_template=template)
    settings = {"num_key_value_heads": 2, **settings}
    return write_model(folder, "AutoModelForCausalLM", family, tokenizer, **settings)
