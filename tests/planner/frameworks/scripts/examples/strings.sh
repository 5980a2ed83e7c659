#!/bin/bash
# MindSpeed's habits: flags in strings, a padded layer count, and its own names for MLA and MoE.
NPUS_PER_NODE=16
NNODES=4
WORLD_SIZE=$(($NPUS_PER_NODE*$NNODES))
DATA_PATH="your data path"
TP=2
PP=4
EP=8
VPP=2
NUM_LAYERS=16

DISTRIBUTED_ARGS="
    --nproc_per_node $NPUS_PER_NODE \
    --nnodes $NNODES \
"
LATENT_ARGS="
    --multi-head-latent-attention \
    --qk-rope-head-dim 32 \
    --qk-nope-head-dim 96 \
    --q-lora-rank 768 \
    --kv-lora-rank 256 \
    --v-head-dim 64 \
    --qk-layernorm
"
EXPERT_ARGS="
    --num-experts 32 \
    --moe-router-topk 4 \
    --moe-intermediate-size 1024 \
    --n-shared-experts 2 \
    --first-k-dense-replace 1 \
    --moe-layer-freq -1 \
    --expert-tensor-parallel-size 1 \
"
GPT_ARGS="
    --spec some.package.specs layer_spec \
    --tensor-model-parallel-size ${TP} \
    --pipeline-model-parallel-size ${PP} \
    --expert-model-parallel-size ${EP} \
    --num-layers-per-virtual-pipeline-stage ${VPP} \
    --num-layers ${NUM_LAYERS} \
    --noop-layers 0,15 \
    --hidden-size 2048 --ffn-hidden-size 8192 --num-attention-heads 16 \
    --padded-vocab-size 100352 --make-vocab-size-divisible-by 1 \
    --mtp-num-layers 1 \
    --recompute-granularity full --recompute-method block --recompute-num-layers 1 \
    --swap-optimizer --use-distributed-optimizer --sequence-parallel \
    --use-flash-attn --use-fused-rmsnorm --swiglu --normalization RMSNorm --disable-bias-linear \
    --position-embedding-type rope --untie-embeddings-and-output-weights \
    --attention-dropout 0.0 --hidden-dropout 0.0 \
    --seq-length 4096 --micro-batch-size 1 --global-batch-size 256 \
    --bf16
"

python -m torch.distributed.launch $DISTRIBUTED_ARGS pretrain_gpt.py \
    $GPT_ARGS \
    $LATENT_ARGS \
    $EXPERT_ARGS \
    --data-path $DATA_PATH \
    --distributed-backend nccl | tee logs/train.log
