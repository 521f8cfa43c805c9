"""Programs that gain from fusion, of the kind for which people turn on torch.compile.

Each builder returns (fn, args), and the same values on every call. `fn` is the thing to compile.
"""

from __future__ import annotations

from tools.benchmark.suite import Suite
from tools.benchmark.workloads import data, layers, science, training

SUITES: dict[str, Suite] = {
    "layers": layers.WORKLOADS,
    "training": training.WORKLOADS,
    "science": science.WORKLOADS,
    "data": data.WORKLOADS,
}

# The command line takes these names too. Each picks rows from several of the sets.
SELECTIONS = {
    "workloads": """
        rms_norm rotary_embedding swiglu_gate gelu_tanh_written_out bias_residual_layer_norm
        masked_softmax adam_update box_iou_thresholds fake_quantise black_scholes
        heat_stencil_float64 nearest_centroid focal_loss_forward_backward modulate_bfloat16
        normalise_uint8_images padded_mean_comparison mask_from_comparisons
    """,
    "more_workloads": """
        soft_capped_attention group_norm_silu nesterov_update distillation_loss
        gaussian_mixture_density haversine_neighbours sobel_edges dequantise_int4_to_float16
        masked_mean_pooling clipped_policy_gradient
    """,
    "held_out": """
        per_head_query_key_norm sliding_window_alibi gru_gates lion_update_with_clipping
        rays_against_spheres blockwise_int8 lennard_jones_float64 reaction_diffusion
        dice_loss_forward_backward mix_experts_bfloat16
    """,
}
