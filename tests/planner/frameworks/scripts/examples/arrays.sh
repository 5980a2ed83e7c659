#!/bin/bash
# Flags in arrays, with a branch on a value that the script's default settles.
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
OUT=${1:-"runs/small model"}
TOKENIZER=${2:-MOCK}
mkdir -p "$(dirname "$OUT")"

GPUS_PER_NODE=8
HOSTS=${HOSTS:-"4"}
WORLD=$(($GPUS_PER_NODE*$HOSTS))
TP=2; PP=2
DTYPE="fp8"

LAUNCH=(--nproc_per_node $GPUS_PER_NODE --nnodes $HOSTS --master_addr ${HEAD:-localhost})
SHAPE=(
	--num-layers 24	# tabs and a comment
    --hidden-size 2048 \
    --ffn-hidden-size 5632 \ 
    --num-attention-heads 16
    --group-query-attention
    --num-query-groups 4
    --swiglu --normalization RMSNorm
    --position-embedding-type rope
    --untie-embeddings-and-output-weights
    --disable-bias-linear
    --attention-dropout 0.0 --hidden-dropout 0.0
)
RUN=(
    --seq-length 8192
    --micro-batch-size 1
    --global-batch-size $((WORLD / (TP * PP) * 16))
    --bf16 --grad-reduce-in-bf16
    --step-note "one value with spaces"
)
NARROW=()
if [[ "$DTYPE" == "fp8" ]]; then
    NARROW+=(
        "--fp8-format hybrid"
        "--fp8-param-gather"
    )
fi
SPLIT=(
    --tensor-model-parallel-size $TP
    # --pipeline-model-parallel-size $PP
    --sequence-parallel
)
SHARDING=(--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather)
RUN+=("${SHARDING[@]}")
if [ "$TOKENIZER" = "MOCK" ] || [ -z "$TOKENIZER" ]; then
    DATA=("--mock-data" "--vocab-size 64000")
else
    DATA=("--tokenizer-model $TOKENIZER" "--vocab-size 32000")
fi

torchrun ${LAUNCH[@]} \
    pretrain_gpt.py \
    ${SHAPE[@]} \
    "${RUN[@]}" \
    ${NARROW[@]} \
    ${SPLIT[@]} \
    ${DATA[@]} --save "$OUT"
