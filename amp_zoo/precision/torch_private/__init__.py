"""Every use of a private torch API. Check this package on each upgrade of torch."""

import torch

from amp_zoo.precision.torch_private.autocast import (
    autocast_blocks_watched,
    cuda_autocast_means_cpu,
    decorated_function,
    may_be_disabled_by_torch,
)
from amp_zoo.precision.torch_private.autograd import (
    is_in_custom_forward,
    is_transformed,
    newest_node,
    remove_ddp_hooks,
    running_custom_function,
    running_node,
    saved_for_backward,
)
from amp_zoo.precision.torch_private.compiler import (
    assume,
    compilation_count,
    compile_backward_without_autocast_from_now_on,
    compiler_set_for_fp32_sets,
    eager_where_compiling_fails,
    keeping_image_size_dynamic,
    mark_dynamic,
    sizes_may_be_one,
    skipped_cuda_graph_count,
    uncompile,
    uncompiled,
)
from amp_zoo.precision.torch_private.dispatcher import (
    below_cpu_autocast,
    count_flops,
    find_op,
    get_fp32_precision,
    intercepted,
    kernel_replaced,
    op_schema,
    ops_with_kernel,
    set_fp32_precision,
    unobserved,
)
from amp_zoo.precision.torch_private.tensors import (
    as_one_module,
    buffer_table,
    copy_all,
    lerp_all,
    view_base,
)

__all__ = [
    "as_one_module",
    "assume",
    "autocast_blocks_watched",
    "below_cpu_autocast",
    "buffer_table",
    "compilation_count",
    "compile_backward_without_autocast_from_now_on",
    "compiler_set_for_fp32_sets",
    "copy_all",
    "count_flops",
    "cuda_autocast_means_cpu",
    "decorated_function",
    "eager_where_compiling_fails",
    "find_op",
    "get_fp32_precision",
    "intercepted",
    "is_in_custom_forward",
    "is_transformed",
    "keeping_image_size_dynamic",
    "kernel_replaced",
    "lerp_all",
    "mark_dynamic",
    "may_be_disabled_by_torch",
    "newest_node",
    "op_schema",
    "ops_with_kernel",
    "remove_ddp_hooks",
    "running_custom_function",
    "running_node",
    "saved_for_backward",
    "set_fp32_precision",
    "sizes_may_be_one",
    "skipped_cuda_graph_count",
    "uncompile",
    "uncompiled",
    "unobserved",
    "view_base",
]


def __getattr__(name: str) -> bool:
    """Answer `IN_BACKWARD` and `MAY_BE_RECOMPUTED` (inside activation checkpointing) afresh.

    They are attributes because `torch.compile` checks those before each call of a graph, whereas
    a function would break the graph.
    """
    if name == "IN_BACKWARD":
        return torch._C._current_graph_task_id() != -1
    if name == "MAY_BE_RECOMPUTED":
        # The non-reentrant kind sets saved-tensor hooks. The reentrant one is a Function.
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        in_function = not torch._C._is_fwd_grad_enabled()
        return (has_hooks or in_function) and not torch.is_inference_mode_enabled()
    raise AttributeError(name)
