# Only the shape is required. The defaults are a Llama's.
name: my-13b
layers: 40
hidden: 5120
ffn_hidden: 13824
heads: 40
kv_heads: 8
vocab: 128256
