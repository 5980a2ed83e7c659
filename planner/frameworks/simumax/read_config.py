"""SimuMax's three JSON files: a model, a strategy and a system."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner import catalog
from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import MORE_MEMORY, SLOWER, Settings
from planner.inputs.stages import dealt, uneven, with_ends
from simulator.errors import InputError

_FIRST = "num_layers_in_first_pipeline_stage"
_LAST = "num_layers_in_last_pipeline_stage"
BITS_A_BYTE = 8


def read(source: Source) -> Reading | None:
    keys = source.keys_at()
    if keys & {"layers", "model", "strategy", "job", "cluster"}:
        return None
    if keys & {"layer_num", "head_num"} and "hidden_size" in keys:
        file = Settings(source.data)
        return _accounted(_model(file, source.path.stem), file)
    if keys & {"tp_size", "pp_size", "micro_batch_num"} and keys & {"world_size", "seq_len"}:
        file = Settings(source.data)

        def refined(given: Mapping[str, Any]) -> Reading:
            return _accounted(_strategy(file, given.get("model", {})), file)

        return replace(refined({}), refine=refined)
    if "accelerator" in keys and keys & {"networks", "num_per_node"}:
        file = Settings(source.data)
        return _accounted(_system(file, source.path.stem), file)
    return None


def _accounted(reading: Reading, file: Settings) -> Reading:
    account(reading, file, "simumax")
    return reading


def _model(file: Settings, name: str) -> Reading:
    def moe() -> dict[str, Any] | None:
        if file.count("expert_num", default=1, least=0) <= 1:
            return None
        return {
            "experts": file.need("expert_num"),
            "top_k": file.need("topk"),
            "expert_ffn_hidden": file.need("moe_ffn_hidden_size", "intermediate_size"),
            "shared_ffn_hidden": file.count("moe_shared_expert_intermediate_size", default=0, least=0),
            "dense_layers": file.count("dense_layers", default=0, least=0),
        }

    def mla() -> dict[str, Any] | None:
        if file.word("attention_type") != "mla":
            return None
        return {
            "q_lora_rank": file.count("q_lora_rank", default=0, least=0),
            "kv_lora_rank": file.need("kv_lora_rank"),
            "qk_nope_head_dim": file.need("qk_head_dim"),
            "qk_rope_head_dim": file.need("qk_pos_emb_head_dim"),
            "v_head_dim": file.need("v_head_dim"),
        }

    reading = Reading({"model": {"name": str(file.raw("model_name") or name)}})
    reading.fill(
        "model",
        layers=lambda: file.need("layer_num"),
        hidden=lambda: file.need("hidden_size"),
        ffn_hidden=lambda: file.need("intermediate_size", "moe_ffn_hidden_size"),
        heads=lambda: file.need("head_num"),
        kv_heads=lambda: file.count("kv_head_num"),
        head_dim=lambda: file.count("head_size"),
        vocab=lambda: file.need("vocab_size"),
        gated_mlp=lambda: file.on("use_swiglu"),
        moe=moe,
        mla=mla,
    )
    return reading


def _strategy(file: Settings, model: Mapping[str, Any]) -> Reading:
    degrees = {name: file.count(f"{name}_size", default=1) for name in ("tp", "pp", "cp", "ep", "etp")}
    vpp = file.count("interleaving_size", default=1)
    micro_batch = file.count("micro_batch_size", default=1)
    reading = Reading({"framework": "megatron", "strategy": {**degrees, "vpp": vpp, "micro_batch": micro_batch}})

    def global_batch() -> int:
        replicas, rest = divmod(file.need("world_size"), degrees["tp"] * degrees["pp"] * degrees["cp"])
        if rest:
            raise InputError("world_size is no multiple of tp_size x pp_size x cp_size")
        return replicas * micro_batch * file.need("micro_batch_num")

    def split() -> list[int] | None:
        if not file.has(_FIRST, _LAST) or not model.get("layers"):
            return None
        first = file.count(_FIRST, least=0)
        last = file.count(_LAST, least=0)
        return uneven(dealt(with_ends(Settings(model).need("layers"), degrees["pp"], first, last), vpp))

    reading.fill("cluster", gpus=lambda: file.need("world_size"))
    reading.fill(
        "job",
        seq_len=lambda: file.need("seq_len"),
        global_batch=global_batch,
        precision=lambda: "fp8" if file.on("fp8") else file.choice("dtype", {"bf16": "bf16", "fp16": "fp16"}, "bf16"),
        attention=lambda: "flash" if file.on("use_flash_sdp", default=True) else "unfused",
        grad_dtype=lambda: (
            "fp32" if file.on("use_fp32_accum_grad", default=True) and not file.on("grad_reduce_in_bf16") else "bf16"
        ),
        fused_cross_entropy=lambda: file.on("cross_entropy_loss_fusion"),
        fused_activation=lambda: None if file.on("use_fused_swiglu", default=True) else False,
    )
    reading.fill(
        "strategy",
        sequence_parallel=lambda: file.on("enable_sequence_parallel", default=True),
        zero=lambda: file.count("zero_state", default=1, least=0, most=3),
        cp_mode=lambda: file.choice("cp_comm_type", {"a2a": "a2a", "all_gather": "all_gather", "p2p": "ring"}, "p2p"),
        layers_per_stage=split,
    )
    _fill_recompute(reading, file, model)
    if file.on("enable_dropout") and not model.get("dropout"):
        note = f"not modelled: enable_dropout; set dropout in the model instead ({MORE_MEMORY})"
        reading.warn_of_more_memory("enable_dropout", note)
    if degrees["pp"] > 1 and not file.on("pp_comm_async", default=True):
        reading.notes.append(f"not modelled: pp_comm_async false ({SLOWER})")
    return reading


def _fill_recompute(reading: Reading, file: Settings, model: Mapping[str, Any]) -> None:
    kind = file.word("recompute_granularity")
    layers = file.count_or_zero("recompute_layer_num")
    if not (file.on("enable_recompute", default=True) and kind and layers):
        return
    if kind == "full_block":
        reading.values["strategy"]["recompute_layers"] = layers
        return
    if kind != "selective_recompute":
        reading.unknown["strategy.recompute_modules"] = f"recompute_granularity {kind[:40]!r} is not known"
        return
    attention = file.on("attn_recompute")
    mlp = file.on("mlp_recompute")
    modules = {
        "core_attn": attention,
        "layernorm": file.on("mla_rms_recompute", "mlp_rms_recompute"),
        "mla_up_proj": attention and bool(model.get("mla")),
        "mlp": mlp,
        "moe": mlp and bool(model.get("moe")),
    }
    reading.values["strategy"]["recompute_modules"] = [name for name, used in modules.items() if used]
    note = f"selective recompute is priced in every layer, not only in the first {layers} of a stage ({MORE_MEMORY})"
    reading.warn_of_more_memory("recompute_layer_num", note)


def _relative(name: str) -> str | None:
    """The shipped device that a name such as `a100_pcie_bf16` starts with."""
    words = re.split(r"[\W_]+", name)[:8]
    for count in range(len(words), 0, -1):
        with suppress(InputError):
            return catalog.device("-".join(words[:count])).name
    return None


def _system(file: Settings, name: str) -> Reading:
    name = str(file.raw("sys_name") or name)
    networks = file.section("networks")
    pcie = networks.on("intra_with_pcie")
    links = ("intra_node_pcie_8x",) if pcie else ("high_intra_node", "low_intra_node")

    def rate(*names: str) -> float:
        if not (value := file.number(*names)):
            raise Unknown(f"{names[0]} is not set")
        return value

    reading = Reading({}, ["SimuMax's efficiency factors and latencies are left out; the planner's own apply"])
    reading.fill(
        "cluster",
        device=lambda: {
            "name": name,
            "like": _relative(name),
            "bf16_tflops": rate("accelerator.op.matmul.tflops", "accelerator.op.default.tflops"),
            "fp8_tflops": file.number("accelerator.op.fp8_matmul.tflops"),
            "memory_gib": rate("accelerator.mem_gbs"),
            "memory_gb_per_s": rate("accelerator.bandwidth.default.gbps"),
            "link_gb_per_s": rate(*(f"networks.{link}.bandwidth.gbps" for link in links)),
            "topology": "pcie" if pcie else "switched",
        },
        gpus_per_node=lambda: file.count("num_per_node"),
        inter_node_gbit_per_gpu=lambda: (
            BITS_A_BYTE * networks.number("inter_node.bandwidth.gbps") or None
        ),  # its gbps is GB/s
    )
    if networks.has("inter_node"):
        reading.notes.append(
            "inter_node's rate is read as one GPU's; if a node shares it, give --inter-node-gbit-per-gpu"
        )
    return reading
