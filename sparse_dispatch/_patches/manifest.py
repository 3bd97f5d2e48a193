"""All that this package changes in torch and other libraries. docs/patches.md is generated from it.

A target is "module:path(parameters)", with the parameters that the patch counts on it starting with.
"""

from typing import NamedTuple


class Feature(NamedTuple):
    """Its targets are patched all together, or not at all."""

    name: str
    when: str
    otherwise: str  # what the user is left with if it does not fit
    targets: tuple[str, ...]
    reads: tuple[str, ...] = ()  # private names that it only calls
    adds: tuple[str, ...] = ()  # new attributes and entries of tables


_FIRST_USE = "the first wrap, compile or load"
_TRANSFORMS = "torch._functorch.eager_transforms"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_FSDP = "torch.distributed.fsdp._fully_shard"
_STATE_DICT = "torch.distributed.checkpoint.state_dict"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_BUILDER = "torch._dynamo.variables.builder"

GRAD = Feature(
    "torch.func.grad",
    _FIRST_USE,
    "It takes and returns dense tensors only; pass values().",
    (f"{_TRANSFORMS}:grad_and_value_impl(func, argnums, has_aux, args, kwargs)",),
)
VJP = Feature(
    "torch.func.vjp",
    _FIRST_USE,
    "It takes and returns dense tensors only; pass values().",
    (f"{_TRANSFORMS}:_vjp_with_argnums(func, primals, argnums, has_aux)",),
)
VMAP = Feature(
    "torch.func.vmap",
    _FIRST_USE,
    "It maps over and returns dense tensors only.",
    ("torch._functorch.apis:vmap_impl(func, in_dims, out_dims, randomness, chunk_size, args)",),
)
MASKED = Feature(
    "torch.masked",
    _FIRST_USE,
    "Its reductions need unwrap() or to_dense() first.",
    tuple(f"torch.masked:{name}(input)" for name in ("sum", "mean", "prod", "amax", "amin")),
)
# AdamW has Adam's step, and LBFGS reads sparse gradients as they are.
_STEPPED = "ASGD Adadelta Adafactor Adagrad Adam Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
OPTIMIZERS = Feature(
    "torch.optim",
    _FIRST_USE,
    "Its optimizers cannot take sparse parameters or gradients; use sparse_dispatch.optim.",
    tuple(f"torch.optim:{name}.step(self, closure)" for name in _STEPPED.split()),
)
GRAD_SCALER = Feature(
    "GradScaler",
    _FIRST_USE,
    "It takes only COO gradients, and makes the host wait for those of tables.",
    ("torch.amp:GradScaler._unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16)",),
)
LOOKUPS = Feature(
    "eager lookup of wrapped tables",
    _FIRST_USE,
    "Lookups give native sparse gradients; use sparse_dispatch.compile.",
    (
        "torch.nn.functional:embedding(input, weight, padding_idx, max_norm, norm_type)",
        "torch.nn.functional:embedding_bag(input, weight, offsets, max_norm, norm_type)",
    ),
    adds=("torch:ops.aten.embedding_sparse_backward",),
)
INIT = Feature(
    "nn.init",
    _FIRST_USE,
    "zeros_ drops a sparse weight's pattern, and ones_ and trunc_normal_ may refuse one; use values().",
    (
        "torch.nn.init:_no_grad_fill_(tensor, val)",
        "torch.nn.init:_no_grad_zero_(tensor)",
        "torch.nn.init:_no_grad_trunc_normal_(tensor, mean, std, a, b)",
    ),
)
MOVING = Feature(
    "Module.to",
    _FIRST_USE,
    "A module with sparse parameters cannot be moved or cast once it is compiled; do that first.",
    ("torch.utils:swap_tensors(t1, t2)",),
)
FLOP_COUNTER = Feature(
    "FlopCounterMode",
    f"{_FIRST_USE}, once it is imported",
    "It leaves sparse work out; use explain().",
    (),
    reads=("torch.utils.flop_counter:FlopCounterMode",),
    adds=("torch.utils.flop_counter:flop_registry",),
)
COLLATE = Feature(
    "default_collate",
    _FIRST_USE,
    "Give the DataLoader a collate_fn that calls torch.stack.",
    (),
    adds=("torch.utils.data._utils.collate:default_collate_fn_map",),
)
DDP = Feature(
    "DistributedDataParallel",
    _FIRST_USE,
    "It cannot take sparse gradients; reduce them with sparse_dispatch.distributed.all_reduce.",
    (
        f"{_DDP}._build_params_for_reducer(self)",
        f"{_DDP}._build_debug_param_to_name_mapping(self, parameters)",
        f"{_DDP}._distributed_broadcast_coalesced(self, tensors, buffer_size, authoritative_rank)",
        f"{_DDP}._pre_forward(self)",
        f"{_DDP}._post_forward(self, output)",
        "torch.nn.parallel.distributed:_DDPJoinHook.main_hook(self)",
        "torch.nn.parallel.distributed:_sync_module_states(module, process_group)",
    ),
    reads=(
        f"{_DDP}._remove_autograd_hooks(self)",
        f"{_DDP}._ddp_init_helper(self, parameters, expect_sparse_gradient, param_to_name_mapping)",
        "torch.nn.parallel.distributed:_find_tensors",
    ),
)
DEEPSPEED = Feature(
    "DeepSpeed",
    f"{_FIRST_USE}, once it is imported",
    "It cannot take sparse gradients; use DistributedDataParallel.",
    (
        f"{_ENGINE}.forward",  # a decorator hides its parameters
        f"{_ENGINE}._configure_distributed_model(self, model)",
        f"{_ENGINE}.buffered_allreduce_fallback(self, grads)",
    ),
)
EXPORT = Feature(
    "torch.export",
    _FIRST_USE,
    "It leaves out our kernels, and fails to save sparse tensors, without naming sparse_dispatch.export.",
    ("torch.export:export(mod)", "torch.export:save(ep)"),
)
TORCHSCRIPT = Feature(
    "torch.jit.save",
    _FIRST_USE,
    "It crashes on a wrapped module; unwrap() that before scripting or tracing it.",
    tuple(f"torch.jit._script:RecursiveScriptModule.{name}(self)" for name in ("save", "save_to_buffer")),
)
PRETRAINED = Feature(
    "save_pretrained",
    f"{_FIRST_USE}, once it is imported",
    "It cannot save sparse weights; call sparse_dispatch.sparsify on the model first.",
    ("transformers.modeling_utils:PreTrainedModel.save_pretrained(self, save_directory)",),
)
FSDP = Feature(
    "fully_shard",
    f"{_FIRST_USE}, once it is imported",
    "It cannot take sparse gradients or parameters; use DistributedDataParallel.",
    (
        "torch.distributed.fsdp:fully_shard(module, mesh)",
        f"{_FSDP}._fsdp_param_group:foreach_reduce(fsdp_params, unsharded_grads)",
        f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback(self)",
    ),
    reads=("torch.distributed.fsdp:FSDPModule._get_fsdp_state(self)",),
)
FLAT_FSDP = Feature(
    "FullyShardedDataParallel",
    f"{_FIRST_USE}, once it is imported",
    "It does not refuse a sparse parameter, and computes wrong results with one; use fully_shard.",
    ("torch.distributed.fsdp._flat_param:FlatParamHandle._validate_tensors_to_flatten(self, tensors)",),
)
CHECKPOINTS = Feature(
    "broadcast_from_rank0",
    f"{_FIRST_USE}, once it is imported",
    "It hangs on a state dict with sparse tensors; load that on every rank.",
    (f"{_STATE_DICT}:_broadcast_state_dict(full_state_dict, local_state_dict, device)",),
)
SHARDED_STATE = Feature(
    "optimizer checkpoints of sharded tables",
    "the first sharded table",
    "An optimizer's state dict holds only its own rank's rows.",
    (
        "torch.optim:Optimizer.state_dict(self)",
        "torch.optim:Optimizer.load_state_dict(self, state_dict)",
    ),
)
SHARDED_NORMS = Feature(
    "gradient clipping of sharded tables",
    "the first sharded table, or sparse parameter under fully_shard",
    "Each rank clips by the norm of its own rows, and DTensors cannot be clipped with sparse parameters.",
    (
        "torch.nn.utils.clip_grad:_get_total_norm(tensors, norm_type)",
        "torch.nn.utils.clip_grad:_clip_grads_with_norm_(parameters, max_norm, total_norm)",
        "torch.nn.utils:get_total_norm(tensors, norm_type)",
        "torch.nn.utils:clip_grads_with_norm_(parameters, max_norm, total_norm)",
    ),
)
DYNAMO = Feature(
    "tracing of sparse tensors",
    "the first compile",
    "Graphs break around sparse work; sparse_dispatch.compile and wrap(model) run it on the eager kernels.",
    (
        f"{_BUILDER}:VariableBuilder._wrap(self, value)",
        f"{_BUILDER}:get_fake_value(node, tx)",
        f"{_BUILDER}:construct_tensor_variable(target_cls, tx, proxy, example_value, subclass_type, options)",
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler(self, gm)",
        "torch._dynamo.convert_frame:trace_frame(code, globals, locals, builtins, closure, compiler_fn)",
    ),
    reads=(f"{_BUILDER}:VariableBuilder.wrap_symint(self, value, dynamism)",),
    adds=("torch._dynamo.variables.tensor:TensorVariable",),
)
INNER_GRADIENTS = Feature(
    "tracing of autograd.grad",
    "the first compile",
    "A loss on a gradient, such as forces, needs torch.func.grad inside the compiled function.",
    ("torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function(self, tx, args, kwargs)",),
    reads=("torch._dynamo.config:trace_autograd_ops",),
)
INDUCTOR = Feature(
    "direct calls from Inductor's code",
    "the first compile",
    "Compiled calls on small batches are slower.",
    (),
    adds=("torch._inductor.select_algorithm:extern_kernels",),
)
LAUNCHES = Feature(
    "launches from Inductor's code",
    "the first compile",
    "On a GPU, a Python operator launches each kernel.",
    (),
    reads=(
        "torch._inductor.ir:UserDefinedTritonKernel.codegen(self, wrapper)",
        "torch.fx.experimental.symbolic_shapes:ShapeEnv._check_frozen(self)",
    ),
    adds=("torch._inductor.lowering:lowerings",),
)
EXPLAIN = Feature(
    "graph breaks in explain",
    "each call of explain, until it returns",
    "Its report lists no graph breaks, and later compiles may remember its sizes.",
    (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break(self)",
        "torch._dynamo.pgo:_CODE_STATE",
    ),
)

FEATURES = [feature for feature in list(vars().values()) if isinstance(feature, Feature)]
