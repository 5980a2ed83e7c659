#!/bin/bash
#SBATCH --job-name=gpt
#SBATCH -N 4   # nodes
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:4
##SBATCH --nodes=64
set -euo pipefail

SIZE=medium
case $SIZE in
  small|tiny) LAYERS=12; HIDDEN=768 ;;
  med*) LAYERS=24; HIDDEN=1024 ;;
  *) echo "no such size"; exit 1 ;;
esac
HEADS=$(expr $HIDDEN / 64)
STAGE=1
CONFIG=./ds.$SLURM_JOB_ID.json
cat <<EOT > $CONFIG
{
  "train_micro_batch_size_per_gpu": 4,
  "zero_optimization": {"stage": $STAGE, "offload_optimizer": {"device": "cpu"}},
  "fp16": {"enabled": true}
}
EOT

options=" \
  --num-layers $LAYERS --hidden-size $HIDDEN --num-attention-heads $HEADS \
  --seq-length 1024 --max-position-embeddings 2048 --vocab-size 50257 \
  --micro-batch-size 4 --global-batch-size 512 --rampup-batch-size 16 16 1000 --fp16"
options="${options} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
if [ $LAYERS -gt 12 ]; then
  options+=" --checkpoint-activations"
fi
export LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 4 --nnodes $SLURM_NNODES"
export CMD="pretrain_gpt.py $options --deepspeed --deepspeed_config $CONFIG"
echo $CMD --num-layers 1
srun --jobid $SLURM_JOB_ID bash -c '$LAUNCHER --node_rank $SLURM_PROCID $CMD' 2>&1 | tee -a train.log
