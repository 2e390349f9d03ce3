"""Writes MiniLM or SmolLM2 from the Hub as a float32 GGUF: to_gguf.py NAME FILE.

llama.cpp's own converter is in none of its packages. This one knows only these two models, and the
benchmark's check of the answers shows that it is right.
"""

import json
import sys
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


def describe_bert(writer, config, tokens):
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])

    def respell(token):
        """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
        if token.startswith("##"):
            return token[2:]
        return token if token[0] + token[-1] == "[]" else "\N{LOWER ONE EIGHTH BLOCK}" + token

    writer.add_token_list([respell(token) for token in tokens])


def describe_llama(writer, config, tokens, merges):
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def interleave(weight, head_size):
    """transformers rotates a head's two halves against each other, and llama.cpp its neighbours."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.transpose(1, 2).reshape(weight.shape)


def convert(name, file):
    config, tokenizer = (
        json.loads(Path(hf_hub_download(name, each)).read_bytes())
        for each in ("config.json", "tokenizer.json")
    )
    family, layers = config["model_type"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(file, family)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    if family == "bert":
        describe_bert(writer, config, tokens)
    else:
        describe_llama(writer, config, tokens, tokenizer["model"]["merges"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    for key, weight in load_file(hf_hub_download(name, "model.safetensors")).items():
        if key.startswith(("pooler.", "embeddings.position_ids")):
            continue
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave(weight, config["hidden_size"] // config["num_attention_heads"])
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
