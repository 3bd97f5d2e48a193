"""What `--quick` runs of the tests that spend their time compiling. Without it, every case runs."""

import random
import subprocess
from collections import defaultdict

# How many cases of each test, spread evenly over its parameters.
CASES = {
    "analysis": {
        "only_the_encoder_of_an_autoencoder_stays_dense": 1,
        "only_the_chosen_experts_are_computed": 1,
        "changing_sizes_checkpoints_and_half_precision": 0,
        "the_option_brings_back_the_nan_of_a_skipped_row": 0,
        "on_a_gpu": 0,
        "experts_on_repeated_tokens_with_interleaved_gates": 0,
        "other_lookups": 0,
        "a_size_that_is_one_only_by_a_guard": 0,
        "a_read_stays_after_the_scatter_that_it_depends_on": 0,
        "random_dense_programs": 2,
    },
    "masks": {
        "masked_products": 2,
        "attention": 2,
        "attention_in_less_precision": 0,
        "one_graph_serves_every_density_and_length": 0,
    },
    "masked_attention": {"spellings_keep_their_empty_rows": 2, "what_is_no_fused_attention_stays": 1},
    "aliases": {
        "a_native_input_changes_as_in_eager_mode": 3,
        "writes_through_views_have_their_gradients": 1,
        "an_input_gets_its_new_pattern_after_the_call": 1,
    },
    "assignment": {
        "compiled": 0,
        "constants_of_one_element_in_a_graph": 0,
        "numbers_dense_and_sparse_values": 3,
        "batched_and_hybrid": 2,
    },
    "at_scale": {
        "compiled": 2,
        "summaries_through_inductor": 0,
        "unique_rows_compiled": 0,
        "equal_rows_are_no_distance_apart": 2,
    },
    "attention": {"dtypes": 1, "layouts": 2, "compiled": 0, "masks_broadcast": 3},
    "batching": {
        "what_is_batched": 6,
        "unlike_tables": 0,
        "steps_on_unread_gradients_on_a_gpu": 0,
        "unlike_tables_on_a_gpu": 0,
        "learned_weights_and_tables_of_two_dtypes": 0,
    },
    "block_kernels": {"block_shapes": 4, "tiles_of_samples": 4, "dtypes": 4},
    "broadcasting": {
        "a_graph_never_makes_the_copies": 0,
        "a_broadcast_that_was_written_to_is_read_as_it_is": 0,
        "a_graph_whose_result_has_a_multiple_of_a_hidden_size": 0,
    },
    "build": {
        "an_unusable_cache_folder_is_explained": 0,
        "other_instruction_sets": 0,
        "without_a_compiler_there_is_one_warning": 0,
    },
    "report": {"kernels_compile_without_spills": 0, "cases": 5},
    "collectives": {
        "all_reduce_in_every_layout_and_algorithm": 1,
        "the_formulas_give_the_bytes_sent": 0,
        "sums_are_exact_in_float32_and_keep_zeros": 0,
    },
    "compressed": {"batches_and_blocks_in_a_graph": 0, "dense_to_blocks_in_a_graph": 0},
    "constructors": {
        "constructors": 0,
        "to_sparse": 0,
        "degree_normalisation_and_edge_dropout": 0,
        "an_inferred_size_and_literal_indices": 0,
    },
    "ddp": {
        "parameters_that_some_ranks_do_not_use": 0,
        "other_orders_and_options": 0,
        "compiled_models": 0,
        "training_matches_one_process": 1,
    },
    "edge_program": {"skewed_and_empty_rows": 4, "dtypes_and_an_epilogue": 2},
    "edge_tiles": {"dtypes": 2, "widths": 3},
    "export": {
        "models": 1,
        "a_sparse_input_has_any_number_of_entries": 1,
        "a_sparse_input_with_a_dynamic_shape": 1,
    },
    "exporting": {"exporting_a_compiled_module_says_what_is_left_out": 1},
    "fake_cuda": {
        "aotinductor_launches_our_kernels_in_a_package": 0,
        "inductors_code_for_a_gat": 0,
        "inductors_code_for_tables": 0,
        "inductors_code_for_pruned_layers": 0,
        "inductors_code_for_a_gcn": 0,
    },
    "function": {"every_operator_gives_what_it_gives_in_python": 0, "every_operator_can_be_recorded": 0},
    "calls": {"the_narrow_side_of_a_chain_is_aggregated": 0},
    "stored_format": {"format_1": 3},
    "install": {"the_examples_run_outside_the_checkout": 0},
    "fsdp": {
        "compiled": 0,
        "two_dimensions": 0,
        "mixed_precision_and_another_divisor": 0,
        "training_goes_on_from_a_checkpoint_at_another_size": 0,
    },
    "functional": {
        "a_tied_table_with_padding": 0,
        "a_table_used_several_times": 0,
        "two_dimensional_ids_and_the_last_offset": 0,
        "a_table_tied_to_an_output_layer": 1,
        "checkpointing": 0,
        "per_sample_weights": 1,
        "bags": 4,
        "autocast": 0,
        "changing_batch_sizes_with_a_gradient_in_place": 0,
        "nothing_as_large_as_the_table_is_allocated": 1,
        "no_ids_and_a_single_id": 0,
        "a_computed_table_is_a_fallback": 0,
        "embedding": 2,
        "a_hot_row": 3,
    },
    "fuse_epilogues": {"activations_leave_no_pointwise_node": 1, "near_misses": 2},
    "package": dict.fromkeys(
        (
            "models",
            "a_process_without_the_package_or_a_compiler",
            "the_cpp_caller",
            "a_bad_index_raises",
            "masked_dense_code",
            "an_operator_that_needs_python_is_named",
            "inputs_unlike_the_example",
            "threads_with_graphs_of_their_own",
            "sparse_inputs_and_sizes_that_the_data_decides",
        ),
        0,
    ),
    "hot": {"no_bit_changes_when_a_call_proves_hot": 2},
    "fuzz": {
        "eager": 1,
        "lowered": 3,
        "eager_writes": 1,
        "lowered_writes": 1,
        "compiled": 1,
        "a_constant_whose_size_depends_on_the_data": 0,
    },
    "gpu_machine": {"every_gpu_test_is_collected_with_only_torch_triton_and_pytest": 0},
    "gpu_steps": {"compiled_tables": 0, "compiled_gcn": 1, "wide_rows_do_not_spill": 0},
    "group_products": {"no_row_gets_a_copy_of_the_weights": 2, "on_the_gpus_path": 0, "through_inductor": 0},
    "grouped_product": {"dtypes": 2, "widths": 3},
    "huge": {"a_million_squared": 30},
    "indexing": {"compiled": 0},
    "inner_gradients": {
        "forces_train_as_written_and_fused": 1,
        "through_inductor": 0,
        "double_backward_from_outside_shows_the_form_that_works": 1,
        "with_a_sparse_matrix_and_a_sparse_table": 0,
    },
    "inputs": {
        "native_arguments": 2,
        "sparse_results_are_native_unless_an_input_was_wrapped": 1,
        "two_inputs_or_one_twice": 0,
        "wrapped_arguments": 1,
        "the_graph_follows_whether_its_input_is_coalesced": 0,
        "checkpointing": 0,
        "code_that_asks_about_the_tensor": 0,
    },
    "joining": {"compiled": 0},
    "kernels": {
        "update_rows": 6,
        "dtypes_on_skewed_rows": 6,
        "widths": 6,
        "segment_argmax": 7,
        "every_epilogue_operation": 4,
    },
    "linear": {"a_weight_that_is_pruned_inside_the_graph": 0, "compiled": 1, "dtypes": 2},
    "leave_to_aten": {
        "a_boolean_sum_with_alpha": 1,
        "an_empty_tensor_at_indices_that_depend_on_the_data": 0,
        "a_complex_sum_into_an_empty_dense_tensor": 0,
        "a_batched_product_whose_size_depends_on_the_data": 0,
        "a_shape_that_is_empty_only_by_its_symbols": 0,
        "an_operand_that_is_empty_only_by_its_symbols": 0,
        "complex_sums_of_empty_and_expanded_tensors": 0,
    },
    "lookups": {
        "unlike_tables_take_four_messages": 0,
        "through_inductor": 0,
        "what_cannot_be_made_first_breaks_the_graph": 0,
    },
    "masking": {"masked_reductions_compile": 0},
    "message_passing": {
        "reductions": 2,
        "a_maximum_finds_its_winner_again": 1,
        "a_long_chain_is_cut": 0,
        "a_maximum_that_the_program_compares_with_its_terms": 0,
    },
    "name_sizes": {"backward_knows_the_sizes_of_merged_sorts": 0},
    "on_gpu": {
        "only_launches_are_left": 1,
        "other_sizes_and_bad_indices": 0,
        "a_coalesced_example": 0,
        "against_dense": 6,
        "a_usual_step": 1,
        "dense_parameters_share_launches": 1,
        "more_parameters_than_a_launch_takes": 0,
    },
    "operator_table": {"marks_come_from_a_run": 10},
    "opcheck": {"opcheck": 14},
    "opinfo": {"against_dense": 20},
    "static_inputs": {"a_modules_sparse_tensor_is_static": 1},
    "gradients": {"one_exchange_of_sizes_serves_all_tables": 0},
    "optimizers": {
        "against_the_twin": 5,
        "stochastic_rounding_keeps_small_steps": 1,
        "half_precision_keeps_float32_state": 2,
        "optimizers_from_before_the_first_wrap": 0,
        "grad_scaler": 1,
        "a_parameter_that_was_wrapped_by_itself": 0,
    },
    "unalias_index_put": {"the_least_of_one_entry": 0},
    "packed_linear": {
        "any_number_of_samples": 2,
        "dtypes": 0,
        "activations": 1,
        "wide_vectors": 0,
        "matrix_tiles": 1,
    },
    "pack_layers": {"through_inductor": 0},
    "patching": {
        "every_target_may_be_missing_and_every_warning_an_error": 0,
        "a_deleted_target_and_a_changed_signature_cost_only_their_features": 0,
    },
    "pattern_kernels": {"large_matrices_against_scipy": 1, "sum_terms": 6, "group_entries": 8},
    "pick_by_aten": {"an_interaction_through_inductor": 0},
    "pointwise": {"a_graph_cannot_read_a_threshold_and_says_so": 0},
    "products": {
        "spelling": 40,
        "dtypes": 7,
        "a_narrowing_product_goes_before_an_aggregation": 1,
        "a_widening_product_goes_after_it": 1,
    },
    "pretrained": {"the_trainer_trains_saves_and_resumes": 0},
    "pyg": {"layers": 1, "through_inductor_without_fullgraph": 0},
    "pyg_table": {"layers": 1},
    "ragged": {
        "one_graph": 2,
        "code_that_depends_on_the_number_is_compiled_as_before": 2,
        "jagged_tensors": 0,
        "several_sequences_of_any_length": 0,
        "with_inductor": 0,
    },
    "random_programs": {"against_eager": 1, "networks_and_second_derivatives": 0},
    "recompiles": {
        "changing_shapes": 0,
        "changing_nnz": 2,
        "a_second_process_hits_the_cache_and_needs_no_import": 0,
    },
    "round_compared": {"a_winner_is_found_in_half_precision": 0},
    "sampled_products": {"compiled": 0},
    "selecting": {
        "the_product_is_never_stored": 1,
        "a_product_that_is_needed_anyway_stays": 0,
        "through_inductor_on_other_sizes": 0,
    },
    "solves": {"compiled": 0, "factors_serve_a_compiled_function": 0},
    "sorting": {"compiled": 0},
    "stock": {"every_operator": 80},
    "sizes": {
        "a_pooled_model_is_one_graph_and_settles": 0,
        "a_pooled_model_through_inductor": 0,
        "layers_that_cannot_be_captured_break_instead": 0,
    },
    "small_product": {"only_narrow_products_beside_our_kernels_take_it": 0},
    "store_masks_as_bytes": {"a_saved_mask_and_a_returned_one": 0},
    "tiles": {
        "a_scatter_into_a_tensor_that_is_not_zero": 1,
        "changing_sizes_settle_after_two_compiles": 0,
        "equal_results_do_not_share_memory": 1,
        "on_the_gpus_path": 1,
        "only_inputs_and_their_gradients_lie_on_the_edges": 0,
        "the_layers_on_many_nodes_are_tiles_too": 0,
    },
    "sparse_attention": {
        "scatter_softmax_and_its_near_misses": 2,
        "a_masked_product_is_never_formed": 1,
        "forward_is_one_kernel": 1,
    },
    "tables": {
        "checkpoints_load_at_another_size_even_after_a_death": 0,
        "lookups_and_gradients_match_a_whole_table": 1,
        "no_rank_holds_the_whole_table": 0,
    },
    "deepspeed": {"deepspeed": 0},
    "docs": {"the_distributed_page": 1},
    "cub": {"the_cuda_source_builds_and_reports_errors": 0},
    "hooks": {"other_backends_still_refuse_sparse_tensors": 1},
    "sparsify": {"a_dense_checkpoint_brings_its_pattern": 1},
    "tuning": {"each_way_gives_the_product": 4},
    "func": {"double_backward": 6, "grad_of_either_argument": 3},
    "scatter_in_place": {"not_on_a_saved_tensor": 0},
    "failures": {"the_other_ranks_fail_within_the_timeout": 0},
    "promises": {"a_flop_counter_from_before_the_first_wrap_counts": 0},
    "concurrency": {"new_patterns_in_every_step_leave_nothing_behind": 0},
    "subclasses": {"fsdp": 0},
    "explain": {"it_changes_nothing": 1, "many_tables_are_grouped_and_bound_by_overhead": 0},
    "disk_cache": {
        "eight_builders_a_killed_one_and_damaged_files": 0,
        "a_read_only_folder_serves_what_it_has": 0,
    },
    "limits": {"under_a_memory_cap": 0},
}
# Of these modules, the seed draws the cases, so that each commit tries other operators.
DRAWN = {"opinfo", "operator_table", "pyg_table", "stock"}


def seed_of_commit(folder):
    try:
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):  # an exported tree, or no git
        return "0"
    return commit[:8].decode()


def left_out(items, seed):
    cases, dropped = defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("gpu"):
            cases[item.path.stem.removeprefix("test_"), item.originalname.removeprefix("test_")].append(item)
    for (module, test), found in cases.items():
        count = min(CASES.get(module, {}).get(test, len(found)), len(found))
        spread = [found[(2 * n + 1) * len(found) // (2 * count)] for n in range(count)]
        kept = random.Random(f"{module} {seed}").sample(found, count) if module in DRAWN else spread
        dropped |= set(found) - set(kept)
    return dropped
