#!/bin/bash
# Megatron-DeepSpeed's habits: lower-case names, sizes found by asking the cluster, and a config made with sed.
dir=`pwd`
seq_len=2048
# model_size=0.35
# num_layers=24
model_size=1.3
num_layers=24
hidden_size=2048
global_batch_size=512
train_tokens=$((300 * 1000000000))
train_samples=$(( 2 * ${train_tokens} / ${seq_len} ))
mp_size=2
no_pp="true"
zero_stage=2
num_gpus=$(($(ds_ssh nvidia-smi --query-gpu=name --format=csv,noheader | wc -l)-2))
num_node=$(( ${num_gpus} / 8 ))
jobname="gpt_${model_size}B_$(date "+%Y.%m.%d_%H.%M.%S")"
if [[ $zero_stage -gt 0 ]]; then
    jobname="${jobname}_z${zero_stage}"
fi
host="${HOSTNAME}"
if [[ "$host" == *"east"* ]]; then
    data_home="/data/east"
fi
trap 'echo "stopped; see --help"; exit 1' ERR
say() { echo "[$(date)] $*" >&2; }
say "starting (with --care"

megatron_options=" \
    --tensor-model-parallel-size ${mp_size} \
    --micro-batch-size 4\
    --global-batch-size ${global_batch_size} \
    --num-layers ${num_layers} \
    --hidden-size ${hidden_size} \
    --num-attention-heads 16 \
    --num-key-value-heads 4 \
    --num-experts 1 \
    --vocab-size 50257 \
    --seq-length ${seq_len} \
    --max-position-embeddings ${seq_len} \
    --train-samples ${train_samples} \
    --data-path ${data_home}/text \
    --use-flash-attn-v2 \
    --fp16"
(( ${mp_size} > 1 )) && megatron_options+=" --sequence-parallel"

config_json="ds_config_gbs${global_batch_size}.json"
sed "s/GBSIZE/${global_batch_size}/" template.json \
    | sed "s/ZERO_STAGE/${zero_stage}/" \
      > ${config_json}
deepspeed_options=" \
    --deepspeed \
    --deepspeed_config ${config_json} \
    --zero-stage ${zero_stage}"
if [[ "${no_pp}" = "true" ]]; then
deepspeed_options="${deepspeed_options} \
    --no-pipeline-parallel"
fi

iteration=0
for (( node = 0; node <= num_node-1; node++ ))
do
    if $(ssh -q worker-"$node" "test -f \"$dir/latest\""); then
        found=$(ssh -q worker-"$node" cat $dir/latest)
        iteration=$(( ${found} > ${iteration} ? ${found} :  ${iteration} ))
    fi
done
while read -r line; do echo "$line"; done < hostfile
extra=()

deepspeed ${dir}/../../pretrain_gpt.py ${megatron_options} ${deepspeed_options} "${extra[@]+"${extra[@]}"}" &>> ${jobname}_${host}.log
