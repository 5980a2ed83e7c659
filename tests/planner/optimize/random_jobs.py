"""Small jobs with small spaces, drawn from a seed, whose memory is tight enough to matter."""

import random

from planner import catalog
from planner.inputs.loading import complete, gather
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.scenarios import priced
from searchspaces.space import Space
from simulator.errors import InputError

PIPELINED = ("megatron", "megatron", "generic", "generic", "torchtitan", "mindspeed", "mindformers")
JOB_CHOICES = (
    {"precision": "fp8"},
    {"attention": "unfused"},
    {"grad_dtype": "bf16"},
    {"fused_cross_entropy": False},
    {"lora_rank": 16},
    {"optimizer_offload": True},
    {"activation_offload": True},
    {"cuda_graphs": True},
    {"compile": True},
    {"moe_routing": "balanced"},
    {"moe_dispatcher": "deepep"},
    {"cross_entropy_chunks": 4},
)
RARE_CHOICES = (
    {"cuda_graph_scope": "step", "framework": "megatron"},
    {"document_tokens": 256},
    {"sample_tokens": 200, "framework": "transformers"},
    {"objective": "dpo", "framework": "transformers-deepspeed"},
    {"dataloader_mask": True, "framework": "megatron", "seq_len": 8192},
)


def random_model(draw, most_layers, regime=None):
    hidden, layers = draw.choice([768, 1536, 3072, 6144]), draw.randint(2, most_layers)
    if regime == "host-bound":
        hidden = min(hidden, 1536)
    model = {
        "layers": layers,
        "hidden": hidden,
        "ffn_hidden": hidden * draw.choice([2, 4]),
        "heads": 12,
        "kv_heads": draw.choice([4, 12]),
        "vocab": draw.choice([1536, 30720, 153600]),
        "tied_embeddings": draw.random() < 0.2,
        "mtp_layers": int(draw.random() < 0.15),
        "dropout": draw.random() < 0.1,
    }
    if draw.random() < 0.35:
        model["moe"] = {
            "experts": draw.choice([4, 6, 24]),
            "top_k": 2,
            "expert_ffn_hidden": hidden // draw.choice([1, 4]),
            "shared_ffn_hidden": draw.choice([0, hidden]),
            "dense_layers": draw.randrange(layers),
        }
    mlp, mixer = "moe" if "moe" in model else "mlp", draw.random()
    if mixer < 0.15:
        model["mla"] = {"kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    elif mixer < 0.25:
        model |= {"sliding_window": 256, "layer_pattern": [f"window+{mlp}", f"window+{mlp}", f"attention+{mlp}"]}
    elif mixer < 0.35:
        model["mamba"] = {"heads": 48, "head_dim": 64, "state_dim": 128, "groups": 12}
        model["layer_pattern"] = [mlp, "mamba", mlp, "attention"]
    elif mixer < 0.4:
        model["linear_attention"] = {"key_heads": 12, "value_heads": 24, "key_head_dim": 128, "value_head_dim": 128}
        model["layer_pattern"] = [f"linear+{mlp}", f"attention+{mlp}"]
    if draw.random() < 0.15:
        tower = {"layers": draw.randint(1, 3), "hidden": 768, "ffn_hidden": 3072, "heads": 12, "input_width": 588}
        tower |= {"tokens": draw.choice([576, 9216]), "frozen": draw.random() < 0.5}
        model["encoders"] = [tower, {"name": "projector", "kind": "projector", "hidden": hidden, "input_width": 768}]
        model["frozen"] = draw.random() < 0.2
    return model


def _roomy_plan(draw, most_layers, regime):
    gpus = draw.choice([2, 4, 4, 6, 8, 8, 12, 16])
    settings = {
        "framework": draw.choice(PIPELINED if draw.random() < 0.8 else catalog.names("frameworks")),
        "gpus": gpus,
        "gpus_per_node": draw.choice([2, 4, 8]),
        "inter_node_gbit_per_gpu": draw.choice([2, 25, 400]),
        "seq_len": draw.choice([384, 3072, 12288]),
        "global_batch": draw.choice([2, 4, gpus, 2 * gpus, 3 * gpus, 24 * gpus]),
        "margin_gib": draw.choice([None, 0, 1]),
    }
    for choice in JOB_CHOICES:
        settings |= choice if draw.random() < 0.12 else {}
    if "activation_offload" not in settings and draw.random() < 0.6:  # an open knob multiplies the layouts
        settings["activation_offload"] = False
    if regime == "host-bound":  # launching the kernels takes about as long as running them
        settings |= {"seq_len": draw.choice([384, 1536]), "cuda_graphs": False, "compile": False}
        settings |= {"inter_node_gbit_per_gpu": 400}
    if regime == "rare keys":
        settings |= draw.choice(RARE_CHOICES)
    if regime == "large batch":  # the steady state decides, and the replay is extrapolated
        settings["global_batch"] = draw.choice([48, 256]) * gpus
    device = {"name": "test", "like": draw.choice(["h100", "h100", "a100", "mi300x", "l40s"]), "memory_gib": 5000}
    return complete(
        gather({"model": random_model(draw, most_layers, regime), "cluster": {"device": device}}, settings),
        needs_strategy=False,
    )


def _pinned(draw, plan):
    """Values that `auto` leaves out, and choices taken from the balancer."""
    pins = (
        {"zero": [0, 1, 2, 3]},
        {"zero": [2, 3], "zero_group": [None, 2]},
        {"overlap_dp": [True, False]},
        {"sequence_parallel": [True, False]},
        {"schedule": ["gpipe", "1f1b"]},
        {"recompute_layers": draw.choice([0, 1, "all", [0, 2], [1, "all"]])},
        {"recompute_modules": [["mlp"], ["core_attn", "layernorm"], ["shared_experts"]]},
    )
    chosen = {name: values for pin in pins if draw.random() < 0.12 for name, values in pin.items()}
    if draw.random() < 0.08:
        cuts = sorted(draw.choices(range(plan.model.layers + 1), k=draw.choice([1, 3])))
        chosen["layers_per_stage"] = [b - a for a, b in zip([0, *cuts], [*cuts, plan.model.layers], strict=True)]
    return Space.parse(chosen)


def with_memory(plan, memory_gib):
    return plan.replace(cluster=plan.cluster.replace(device=plan.cluster.device.replace(memory_gib=memory_gib)))


def _needed_gib(plan, strategy):
    ranks = priced(plan.replace(strategy=strategy)).predicted.memory_by_rank
    return max(rank.needed_gib + rank.margin_gib for rank in ranks)


def _attempt(draw, most_layers, most_layouts, regime):
    plan = _roomy_plan(draw, most_layers, regime)
    options = Options(_pinned(draw, plan), per_stage_recompute=draw.random() < 0.35, alternatives=0)
    layouts = objective_of(plan, options, None).layouts
    grid, sharding = draw.choice(list(layouts.families()))
    schedule, vpp = draw.choice(layouts.schedules(grid.dense, sharding.pp))
    if sharding.pp == 1 and draw.random() < 0.6:
        return None
    # Shrink the space around one layout, a dimension at a time.
    values = grid.dense._asdict() | grid.experts._asdict() | sharding._asdict() | {"schedule": schedule, "vpp": vpp}
    values["recompute_modules"] = [list(draw.choice(layouts.module_sets)) if draw.random() < 0.4 else []]
    space, names = options.space, draw.sample(list(values), len(values))
    while layouts.size > most_layouts and names:
        name = names.pop()
        space = space.narrowed({name: [values[name]] if name == "zero_group" else values[name]})
        layouts = objective_of(plan, Options(space), None).layouts
    strategy = draw.choice([layout for layout in layouts if layout.choices == layouts.variants.all[0]]).strategy(
        plan.cluster.gpus
    )
    least, most = (_needed_gib(plan, strategy.replace(recompute_layers=count)) for count in ("all", 0))
    memory_gib = draw.choice([0.97 * least, 1.3 * most, *(draw.uniform(least, most) for _ in range(4))])
    memory_gib *= 1.0001  # the solver rounds bytes up, so it may refuse a plan that fits to the last one
    return with_memory(plan, memory_gib), Options(space, options.per_stage_recompute, alternatives=0)


def random_job(seed, most_layers=12, most_layouts=16, regime=None):
    """A plan without a strategy, and options whose space has a legal layout."""
    draw = random.Random(seed)
    while True:
        try:
            if found := _attempt(draw, most_layers, most_layouts, regime):
                return found
        except (InputError, IndexError):  # the drawn values do not go together
            continue
