"""What the optimizers share: the step, float32 state, and state dicts."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import HALF, accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.updates import Rule, Scalar, Update
from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.memory import filled
from sparse_dispatch.lowering.primitives.update_rows import kind_of, update_rows
from sparse_dispatch.lowering.torch_internals import (
    has_plain_storage,
    never_compiled,
    step_is_watched,
    watched_without_modes,
)
from sparse_dispatch.optim import _sparse_parameters
from sparse_dispatch.optim._prepared import PreparedStep, with_floats
from sparse_dispatch.optim._targets import Target

Group = dict[str, Any]


class Plan(NamedTuple):
    """The rule is called as rule(g, p, *states, scale, *scalars), where scale * g is the true gradient."""

    rule: Rule
    states: Sequence[str]
    scalars: Sequence[Scalar]


def suits_kernels(x: Tensor) -> bool:
    """Unlike a DTensor, say. Subclasses of Parameter do, as their data is a plain tensor."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) or type(x.detach()) is Tensor
    return (is_plain and has_plain_storage(x)) or is_sparse(x)


class FusedOptimizer(Optimizer):
    _twin: ClassVar[type[Optimizer]]
    # GradScaler then leaves unscaling to the step, which unlike `unscale_` accepts float16 gradients.
    _step_supports_amp_scaling = True
    _counts_steps: ClassVar[bool] = True
    _prepared: PreparedStep | None = None

    def __init__(self, params: Any, stochastic_rounding: bool, **options: Any) -> None:
        """`foreach` and `fused` choose among the twin's kernels, so they make no difference here."""
        for name in ("differentiable", "capturable"):
            if options.get(name):
                raise NotImplementedError(f"{type(self).__name__}: {name}=True is not supported")
        options |= {"foreach": None, "fused": None}
        defaults = self._twin([torch.zeros(0)], **options).defaults  # the twin checks the options
        super().__init__(params, {**defaults, "stochastic_rounding": stochastic_rounding})

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """The base class wraps `step` with this. Its own wrapper takes longer than a small step."""
        hooked = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(*args: Any, **kwargs: Any) -> Any:
            is_watched = is_dynamo_compiling() or step_is_watched(args[0])
            return (hooked if is_watched else func)(*args, **kwargs)

        return never_compiled(step, below=False)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if is_dynamo_compiling() or not set_to_none or watched_without_modes():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None

    def _plan(self, p: Tensor, group: Group, step: Scalar, state: dict[str, Any]) -> Plan:
        raise NotImplementedError

    def _initial_value(self, group: Group) -> float:
        return 0.0

    def _has_state_by_row(self, p: Tensor) -> bool:
        return False

    def _state_shape(self, p: Tensor) -> torch.Size:
        return p.shape[:1] if self._has_state_by_row(p) else p.shape

    def _check_state(self, p: Tensor, state: dict[str, Any]) -> None:
        for name, x in state.items():
            if name != "step" and isinstance(x, Tensor) and x.dim() and x.shape != self._state_shape(p):
                raise OperandError(
                    f"{type(self).__name__}: the state {name!r} has shape {tuple(x.shape)}, but a parameter "
                    f"of shape {tuple(p.shape)} needs {tuple(self._state_shape(p))}"
                )

    def _new_state(self, p: Tensor, like: Tensor, group: Group) -> Tensor:
        value, dtype = self._initial_value(group), accumulation_dtype(like.dtype)
        if not suits_kernels(p):
            like = like.detach().abs().mean(tuple(range(1, p.dim()))) if self._has_state_by_row(p) else like
            return torch.full_like(like, complex(value, value) if like.is_complex() else value)
        if is_sparse(p):
            shape = like.shape
        elif (shape := self._state_shape(p)) != p.shape:
            dtype = dtype.to_real()
        x = filled(shape, complex(value, value) if dtype.is_complex else value, dtype, like.device)
        if self._has_state_by_row(p) or is_sparse(p) or p.is_contiguous() or is_sparse(p.grad):
            return x
        return x.as_strided(shape, torch.empty_like(like, device="meta").stride())

    def _check_repeatable(self, p: Tensor, group: Group, step: float, state: dict[str, Any]) -> None:
        """A replayed CUDA graph repeats the numbers that the host worked out during the capture."""
        plan = self._plan(p, group, step, state)
        if any(state.get(name) is None for name in plan.states):
            problem = "it would make the state anew; take a step before the capture"
        elif group["stochastic_rounding"] and p.dtype in HALF:
            problem = "it would repeat the draws of stochastic rounding; step outside the graph"
        elif plan != self._plan(p, group, step + 1, state):
            problem = "the update depends on the number of steps; step outside the graph"
        else:
            return
        raise RuntimeError(f"{type(self).__name__}: a CUDA graph cannot replay this step, as {problem}")

    def _scalars(self, p: Tensor, group: Group, step: Scalar, state: dict[str, Any], scale: Scalar) -> Plan:
        """The plan, with the scale as its first scalar."""
        rule, names, scalars = self._plan(p, group, step, state)
        return Plan(rule, names, (-scale if group["maximize"] else scale, *scalars))

    def _prepare(self, target: Target, group: Group, scale: float) -> tuple[Plan, Update, dict[str, Any]]:
        """The update, and the state as it will be afterwards."""
        p, dense = target.parameter, target.dense
        state = dict(self.state.get(p, {}))
        self._check_state(p, state)
        if target.sparse is not None:
            state = _sparse_parameters.state_as_values(target.sparse, state)
        step = float(state.get("step", 0)) + 1
        if streams.is_capturing(dense.device):
            self._check_repeatable(p, group, step, state)
        plan = self._scalars(p, group, step, state, scale)
        for name in plan.states:
            if state.get(name) is None:
                state[name] = self._new_state(p, dense, group)
            elif state[name].device != dense.device:  # the model was moved
                state[name] = state[name].to(dense.device)
        if self._counts_steps:
            state["step"] = torch.full(
                (), step, dtype=torch.float32 if step < 2**24 else torch.float64, device="cpu"
            )
        seed = None
        if group["stochastic_rounding"] and dense.dtype in HALF:
            seed = int(torch.randint(2**31, (), device="cpu"))
        tables = target.tables([state[name] for name in plan.states])
        if target.sparse is not None:
            state = _sparse_parameters.state_as_sparse(target.sparse, state)
        return plan, Update(target.terms, tables, plan.scalars, seed), state

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Bad input raises before any is changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            return loss
        grad_scale = getattr(self, "grad_scale", None)
        scale = 1.0 if grad_scale is None else 1 / float(grad_scale)
        prepared = self._prepared
        if prepared is None or (calls := prepared.calls(self, scale)) is None:
            prepared, calls = PreparedStep(self.param_groups), []
        if prepared.others:
            with torch.no_grad():
                self._update(prepared, scale)
        for batch, tensors, scalars in calls:
            batch.run(tensors, scalars, scale)
        self._prepared = prepared
        return loss

    def _update_with_torch(self, parameters: list[Tensor], group: Group) -> None:
        """The twin's own step on our state, without its hooks."""
        twin = object.__new__(self._twin)
        vars(twin).update(vars(self), param_groups=[{**group, "params": parameters}])
        inspect.unwrap(self._twin.step)(twin)

    def _update(self, prepared: PreparedStep, scale: float) -> None:
        """Of the parameters that are not prepared. Afterwards the plain and dense ones are."""
        for_torch: dict[int, list[Tensor]] = defaultdict(list)
        updates: dict[Rule, list[Update]] = defaultdict(list)
        direct: dict[tuple[Any, ...], dict[Tensor, Update]] = defaultdict(dict)
        targets, groups = [], [with_floats(group) for group in self.param_groups]
        for p, number in prepared.others.items():
            if (grad := p.grad) is None:
                continue
            if is_sparse(grad) or is_sparse(p) or (suits_kernels(p) and suits_kernels(grad)):
                target = Target(p, grad, self._has_state_by_row(p))
                plan, update, state = self._prepare(target, groups[number], scale)
                updates[plan.rule].append(update)
                targets.append((target, grad, state))
                if target.is_direct and update.seed is None:
                    direct[number, plan.rule, plan.states, kind_of(update)][p] = update
            elif groups[number]["stochastic_rounding"] and p.dtype in HALF:
                raise NotImplementedError(
                    f"{type(self).__name__}: stochastic_rounding needs plain tensors, not a "
                    f"{type(p).__name__} with a {type(grad).__name__} gradient; turn it off there"
                )
            else:
                for_torch[number].append(p)
        for number, parameters in for_torch.items():
            for p in parameters if scale != 1 else ():
                p.grad.mul_(scale)  # type: ignore[union-attr]
            self._update_with_torch(parameters, self.param_groups[number])
        for rule, batch in updates.items():
            update_rows(rule, batch)
        for target, grad, state in targets:
            target.finish()
            if state:
                self.state[target.parameter].update(state)
            if scale != 1:
                grad.mul_(scale)  # as GradScaler leaves it after any other optimizer
        for (number, rule, names, _), members in direct.items():
            prepared.add(self, number, rule, names, members)

    def _loaded(self, p: Tensor, name: str, x: Any) -> Any:
        if name == "step":
            return torch.as_tensor(x).to("cpu", torch.float32 if x < 2**24 else torch.float64, copy=True)
        if not isinstance(x, Tensor):
            return x
        x, dtype = wrap_tensor(x), accumulation_dtype(p.dtype) if suits_kernels(p) else p.dtype
        x = x.to(p.device, dtype if x.is_complex() else dtype.to_real(), copy=True)
        if isinstance(x, SparseTensor) and is_sparse(p):
            x._is_saved_natively = True
            return x
        return x.to_dense() if is_sparse(x) else x

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the twin's too. The base class would round the state to the dtype of its parameter."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            if [len(g["params"]) for g in saved["param_groups"]] != [
                len(g["params"]) for g in self.param_groups
            ]:
                return saved  # for the base class to refuse
            groups = []
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append({**group, **saved_group})  # a twin lacks some options
                for p, key in zip(group["params"], saved_group["params"], strict=True):
                    if state := saved["state"].get(key):
                        self._check_state(p, state)
                        loaded[p] = {name: self._loaded(p, name, x) for name, x in state.items()}
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
