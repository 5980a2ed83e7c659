"""Mistakes in a Megatron command line that the plan read from it would hide."""

import difflib
from contextlib import suppress

from planner.frameworks.megatron.read_model import experts
from planner.frameworks.megatron.read_pipeline import leaves_a_remainder
from planner.inputs.reading import Unknown
from planner.inputs.settings import SLOWER, Cases, Settings

# A typo in one of these reads as its default. No flag of Megatron's is within two letters of another here.
DECISIVE = (
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    *("context_parallel_size", "expert_tensor_parallel_size", "num_layers_per_virtual_pipeline_stage"),
    *(f"recompute_{key}" for key in ("granularity", "method", "num_layers", "modules", "activations")),
    *("sequence_parallel", "use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"),
    *("micro_batch_size", "global_batch_size", "group_query_attention", "num_query_groups", "ffn_hidden_size"),
)
REFUSED = "Megatron would refuse this: "
_SLIPS: Cases = [
    (
        leaves_a_remainder,
        f"{REFUSED}the stages do not divide the layers. They are priced as evenly as can be, "
        "and `planner export` writes the layout that this needs",
    ),
    (
        lambda a: a.word("recompute_granularity") == "full" and not a.has("recompute_method"),
        f"{REFUSED}--recompute-granularity full needs --recompute-method. It is priced as uniform",
    ),
    (
        lambda a: a.count("seq_length", default=1) > (a.count("max_position_embeddings") or 2**62),
        f"{REFUSED}--seq-length is above --max-position-embeddings",
    ),
    (
        lambda a: a.on("overlap_param_gather") and not a.on("overlap_grad_reduce", "use_megatron_fsdp"),
        f"{REFUSED}--overlap-param-gather needs --overlap-grad-reduce",
    ),
    (
        lambda a: (
            a.has("recompute_method", "recompute_num_layers", "recompute_modules")
            and not a.has("recompute_granularity", "recompute_activations")
        ),
        "the recompute flags have no effect without --recompute-granularity",
    ),
]


def slips(args: Settings, *, mindspeed: bool) -> list[str]:
    notes = []
    for name in args.values.keys() - set(DECISIVE):
        near = [known for known in DECISIVE if abs(len(known) - len(name)) <= 2]
        notes += [
            f"{args.spell(name)} was ignored; did you mean {args.spell(known)}?"
            for known in difflib.get_close_matches(name, near, 1, 0.92)
        ]
    notes = sorted(notes) + args.notes(_SLIPS)
    with suppress(Unknown):
        fusions = ("moe_grouped_gemm", "moe_permute_fusion")[: 1 if mindspeed else 2]
        if experts(args) and (absent := [args.spell(name) for name in fusions if not args.on(name)]):
            notes.append(f"the experts are priced as if {' and '.join(absent)} were given ({SLOWER})")
    return notes
