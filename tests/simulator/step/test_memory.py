"""The ledger against closed forms, published readings, and dry runs whose figures are written out here."""

import pytest

import planner

GIB = 2**30
PARAMETERS = 8_030_261_248  # of Llama 3 8B
VOCABULARY_PARAMETERS = 2 * 128256 * 4096
MATRICES = PARAMETERS - VOCABULARY_PARAMETERS
LOGITS = 4096 * 128256


def predicted(model="llama3-8b", **settings):
    given = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 32, "tp": 1} | settings
    return planner.estimate(model, **given).predicted


def rank(**settings):
    return predicted(**settings).memory_by_rank[0]


def allocated_bytes(**settings):
    return GIB * predicted(**settings).peak_allocated_gib


HUGGING_FACE = {"framework": "transformers", "zero": 3, "global_batch": 8}


@pytest.mark.parametrize(
    ("settings", "traced_gib"),
    [
        (HUGGING_FACE, 44.1),
        (HUGGING_FACE | {"recompute_layers": "all"}, 20.58),
        (HUGGING_FACE | {"lora_rank": 16}, 32.71),
        (HUGGING_FACE | {"lora_rank": 16, "recompute_layers": "all"}, 11.23),
        # Liger-Kernel's published log
        (
            HUGGING_FACE | {"gpus": 4, "seq_len": 512, "micro_batch": 48, "global_batch": 192, "recompute_layers": 32},
            66.75,
        ),
        (
            {"framework": "torchtitan", "framework_version": "0.2.2", "seq_len": 8192, "micro_batch": 2}
            | {"global_batch": 16, "fused_cross_entropy": False, "recompute_modules": "per_op"},
            67.4,
        ),
        (
            {"model": "qwen3-30b-a3b", "framework": "torchtitan", "framework_version": "0.2.2", "gpus": 32}
            | {"seq_len": 2048, "global_batch": 16, "tp": 4, "ep": 4},
            25.0,
        ),
    ],
)
def test_allocated_memory_of_known_runs(settings, traced_gib):
    assert predicted(**settings).peak_allocated_gib == pytest.approx(traced_gib, rel=0.02)


ZERO = {"framework": "transformers-deepspeed", "gpus": 32, "global_batch": 32}
OLD_TORCHTITAN = {"framework": "torchtitan", "framework_version": "0.2.2", "gpus": 32}


@pytest.mark.parametrize(
    ("preset", "settings", "traced_gib"),
    [
        ("qwen3-8b", ZERO | {"zero": 1, "precision": "fp16", "grad_dtype": "fp32", "fused_optimizer": False}, 12.6),
        ("llama3-70b", OLD_TORCHTITAN | {"tp": 2, "pp": 2, "recompute_layers": "all"}, 13.7),
    ],
    ids=["ZeRO-1 keeps whole fp32 gradients under fp16", "a pipeline keeps the embedding's whole gradient"],
)
def test_allocated_memory_of_dry_runs_of_four_layers(preset, settings, traced_gib):
    model = {"model": planner.load(preset, device="h100").model.replace(layers=4).to_dict()}
    allocated_gib = predicted(model, seq_len=2048, fused_cross_entropy=False, **settings).peak_allocated_gib
    assert allocated_gib == pytest.approx(traced_gib, rel=0.02)


def test_reserved_memory_of_torchtitans_published_run():
    settings = {"framework": "torchtitan", "device": "h100-94gb", "seq_len": 8192, "micro_batch": 2, "global_batch": 16}
    settings |= {"fused_cross_entropy": False, "recompute_modules": "per_op"}
    fixed = predicted(**settings)
    assert fixed.peak_reserved_gib == pytest.approx(82.4, rel=0.05)
    expandable = predicted(**settings, expandable_segments=True)
    assert fixed.peak_allocated_gib < expandable.peak_reserved_gib < fixed.peak_reserved_gib


@pytest.mark.parametrize(
    ("settings", "more_bytes_a_logit"),
    [({"loss_kernel": "native"}, 8), ({"fused_cross_entropy": False}, 4), ({"framework_version": "0.19.2"}, 8)],
)
def test_megatrons_other_losses_against_the_one_in_place(settings, more_bytes_a_logit):
    more_bytes = allocated_bytes(**settings) - allocated_bytes()
    assert more_bytes / LOGITS == pytest.approx(more_bytes_a_logit, abs=0.2)


def test_mindformers_has_no_fused_loss():
    assert allocated_bytes(framework="mindformers") == allocated_bytes(
        framework="mindformers", fused_cross_entropy=False
    )


@pytest.mark.parametrize(("framework", "freed_tensors"), [("megatron", 0), ("mindspeed", 2 * 32)])
def test_recomputing_norms_frees_only_those_that_stand_alone(framework, freed_tensors):
    kept = rank(framework=framework).activations_gib
    freed = kept - rank(framework=framework, recompute_modules="layernorm").activations_gib
    assert freed * GIB == pytest.approx(freed_tensors * 2 * 4096 * 4096)


@pytest.mark.parametrize(
    ("settings", "matrix_bytes", "vocabulary_bytes"),
    [
        ({}, 12, 12),
        ({"master_weights": "remainders"}, 10, 10),
        ({"master_weights": "none", "optimizer_dtype": "bf16"}, 4, 4),
        ({"optimizer": "muon"}, 8, 12),
        ({"optimizer": "adam8bit"}, 6, 12),
        ({"precision": "fp32"}, 8, 8),
    ],
)
def test_the_optimizers_bytes_a_parameter(settings, matrix_bytes, vocabulary_bytes):
    expected = matrix_bytes * MATRICES + vocabulary_bytes * VOCABULARY_PARAMETERS
    assert rank(zero=0, **settings).optimizer_gib * GIB == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("settings", "matrix_bytes"),
    [
        ({"precision": "fp8"}, 2),
        ({"precision": "fp8", "fp8_param_gather": False}, 4),
        ({"precision": "fp8", "device": "b200"}, 1),
        ({"precision": "nvfp4", "device": "b200"}, 1.125),
        ({"framework": "transformers", "zero": 0, "lora_rank": 1, "base_weights": "nf4"}, 0.516),
    ],
)
def test_only_the_layers_matrices_are_quantised(settings, matrix_bytes):
    expected = matrix_bytes * MATRICES + 2 * VOCABULARY_PARAMETERS
    assert rank(**settings).weights_gib * GIB == pytest.approx(expected, rel=0.005)


def test_fused_experts_are_not_quantised():
    settings = {"framework": "transformers", "zero": 0, "lora_rank": 1, "base_weights": "nf4"}
    experts = 48 * 128 * 3 * 2048 * 768
    assert rank(model="qwen3-30b-a3b", **settings).weights_gib * GIB > 2 * experts


def test_fp32_doubles_the_activations():
    settings = {"framework": "fsdp", "zero": 3, "cross_entropy_chunks": 8}
    ratio = rank(precision="fp32", **settings).activations_gib / rank(**settings).activations_gib
    assert ratio == pytest.approx(2, rel=0.01)


def test_adapters_are_counted_as_peft_counts_them():
    """peft prints 3,407,872 trainable parameters for rank 8 on this model's queries and values."""
    moments_gib = rank(framework="transformers", zero=0, lora_rank=8, lora_targets="q,v").optimizer_gib
    assert moments_gib * GIB == pytest.approx(8 * 3_407_872)


def test_megatrons_unfused_activation_saves_both_factors_of_its_product():
    more_gib = rank(fused_activation=False).activations_gib - rank().activations_gib
    assert more_gib * GIB == pytest.approx(2 * 32 * 2 * 4096 * 14336)


def test_the_loaders_mask_is_on_both_end_stages_and_is_not_split_by_cp():
    settings = {"seq_len": 32768, "pp": 4, "cp": 2}
    pairs = zip(
        predicted(dataloader_mask=True, **settings).memory_by_rank, predicted(**settings).memory_by_rank, strict=True
    )
    assert [masked.allocated_gib - plain.allocated_gib for masked, plain in pairs] == pytest.approx([1, 0, 0, 1])


def test_unsharded_start_up_is_a_peak_of_its_own():
    settings = {"model": "llama3-70b", "gpus": 256, "global_batch": 256, "zero": 3, "recompute_layers": "all"}
    assert predicted(**settings).fits
    assert allocated_bytes(meta_device_init=False, **settings) > 2 * 70e9


def test_deepspeed_keeps_16_bit_gradients_unless_told_not_to():
    settings = {"framework": "deepspeed", "zero": 1}
    more_gib = rank(immediate_grad_update=False, **settings).gradients_gib - rank(**settings).gradients_gib
    assert more_gib * GIB == pytest.approx(2 * PARAMETERS)


def test_fsdp_without_sync_keeps_whole_gradients():
    assert rank(framework="transformers", zero=3, sync_each_batch=False).gradients_gib * GIB == 2 * PARAMETERS


def test_pytorchs_pipeline_keeps_a_buffer_for_every_micro_batch():
    settings = {"framework": "torchtitan", "gpus": 4, "pp": 4}
    few, many = (predicted(global_batch=count, **settings).memory_by_rank for count in (8, 40))
    more_gib = [later.allocated_gib - earlier.allocated_gib for earlier, later in zip(few, many, strict=True)]
    assert more_gib == pytest.approx([1, 2, 2, 1])  # 32 tensors of 32 MiB from each neighbour


def test_an_offloaded_zero_keeps_its_gradients_on_the_host_which_may_not_do():
    settings = {"framework": "transformers-deepspeed", "zero": 3, "optimizer_offload": True}
    result = predicted(**settings)
    assert result.memory_by_rank[0].gradients_gib == 0
    assert result.host_memory_gib * GIB == pytest.approx(16 * PARAMETERS)
    assert [predicted(host_memory_gib=gib, **settings).host_fits for gib in (None, 100, 500)] == [None, False, True]


@pytest.mark.parametrize(
    ("zero", "grad_dtype", "width"), [(2, "fp32", 4 / 8), (2, "bf16", 0), (1, "fp32", 4), (1, "bf16", 2)]
)
def test_below_stage_3_an_offloaded_zero_adds_gradients_up_on_the_device(zero, grad_dtype, width):
    """DeepSpeed's `_build_compact_grad_partition_buffer`, and at stage 1 each parameter's `grad_accum`."""
    held = rank(framework="deepspeed", zero=zero, grad_dtype=grad_dtype, optimizer_offload=True)
    assert held.gradients_gib * GIB == pytest.approx(width * PARAMETERS)


def test_the_output_says_that_the_host_is_too_small(cli):
    flags = ["--device", "h100", "--gpus", 8, "--zero", 1, "--optimizer-offload", "--host-memory-gib", 100]
    assert "does not fit: a node has 100 GiB" in cli("estimate", "llama3-8b", *flags).out


def test_an_old_fsdp1_keeps_each_recomputed_layers_input_and_its_gradient_under_lora():
    """Counted on real tensors under torch 2.4.1 and transformers 4.45.2, which hold one more for each layer."""
    job = {"framework": "transformers", "device": "h100", "gpus": 2, "zero": 3, "seq_len": 4096, "global_batch": 8}
    job |= {"micro_batch": 4, "recompute_layers": "all", "fused_cross_entropy": True, "fused_kernels": True}

    def added_gib(**settings):
        old, new = (planner.estimate("llama3-8b", framework_version=v, **job, **settings) for v in ("4.45", "4.57"))
        return old.predicted.peak_allocated_gib - new.predicted.peak_allocated_gib

    assert added_gib(lora_rank=16) == pytest.approx(32 * 4 * 4096 * 4096 * 2 / 2**30)
    assert added_gib() == 0


def test_under_mtp_megatrons_last_stage_has_an_embedding_beside_even_a_tied_head():
    def last_weights_gib(tied):
        model = {"layers": 4, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 65536, "mtp_layers": 1}
        return predicted({"model": model | {"tied_embeddings": tied}}, pp=2).memory_by_rank[-1].weights_gib

    assert last_weights_gib(tied=True) == last_weights_gib(tied=False)


@pytest.mark.parametrize(("layout", "traced_gib"), [({}, 13.18), ({"tp": 2}, 8.82), ({"pp": 2}, 14.80)])
def test_torchtitans_chunked_loss_holds_the_heads_summed_gradient_beside_all_activations(layout, traced_gib):
    model = planner.load("llama3-8b", device="h100").model.replace(layers=4)
    job = {"framework": "torchtitan", "framework_version": "0.4.0", "zero": 3, "cross_entropy_chunks": 8}
    estimated = predicted({"model": model.to_dict()}, micro_batch=2, **job, **layout)
    assert estimated.peak_allocated_gib == pytest.approx(traced_gib, rel=0.02)


@pytest.mark.parametrize(
    ("preset", "settings", "traced_gib"),
    [
        ("gemma2-9b", {"seq_len": 8192}, 73.33),  # its softcap saves one more copy of the scores
        ("gpt-oss-20b", {}, 34.21),  # its softmax stays in 16 bits
        ("llama3-8b", {}, 27.19),
        ("llama3-8b", {"seq_len": 8192, "recompute_layers": "all"}, 32.91),
    ],
)
def test_hugging_faces_eager_attention_holds_what_dry_runs_do(preset, settings, traced_gib):
    model = planner.load(preset, device="h100").model.replace(layers=4)
    job = {"framework": "transformers", "zero": 3, "global_batch": 16, "attention": "unfused"}
    estimated = predicted({"model": model.to_dict()}, **job | settings)
    assert estimated.peak_allocated_gib == pytest.approx(traced_gib, rel=0.02)


def test_a_measured_imbalance_widens_the_margin():
    def first_rank(spread):
        job = {"gpus": 64, "global_batch": 64, "ep": 32, "zero": 1, "expert_load_spread": spread}
        return predicted("qwen3-30b-a3b", **job).memory_by_rank[0]

    usual, skewed = first_rank(1), first_rank(3)
    assert skewed.margin_gib - usual.margin_gib == pytest.approx(2 * 0.05 * usual.allocated_gib)
