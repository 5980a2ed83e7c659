#!/bin/bash
# Llama-3-8B on two nodes of eight GPUs, split as someone might first guess.
TP=4
PP=2

torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py \
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 \
  --num-attention-heads 32 --group-query-attention --num-query-groups 8 \
  --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
  --position-embedding-type rope --rotary-base 500000 --max-position-embeddings 8192 \
  --attention-dropout 0 --hidden-dropout 0 \
  --tokenizer-type NullTokenizer --vocab-size 128256 --mock-data --no-create-attention-mask-in-dataloader \
  --seq-length 8192 --micro-batch-size 1 --global-batch-size 128 --bf16 \
  --tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP --sequence-parallel \
  --use-distributed-optimizer \
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \
  --lr 3e-4 --train-iters 1000 --ckpt-format torch_dist
