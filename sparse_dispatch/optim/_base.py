"""What the optimizers share: the step, float32 state, and state dicts."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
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
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.update_rows import kind_of, kind_of_tables, update_rows
from sparse_dispatch.lowering.torch_internals import (
    has_plain_storage,
    never_compiled,
    step_is_watched,
    watched_without_modes,
)
from sparse_dispatch.optim import _numbers, _sparse_parameters
from sparse_dispatch.optim._numbers import Group, Scaling, needs_device
from sparse_dispatch.optim._prepared import PreparedStep
from sparse_dispatch.optim._targets import Target

_UNSCALED = Scaling()


class _Work(NamedTuple):
    """One parameter's step, before its scalars are known."""

    target: Target
    grad: Tensor
    rule: Rule
    names: tuple[str, ...]
    update: Update
    state: dict[str, Any]  # as it will be afterwards, but for the count of steps


class _Class(NamedTuple):
    """Parameters whose scalars are worked out together."""

    group: int
    device: torch.device | None  # see Note [Numbers on the device]
    is_first: bool  # whether the state is new


def suits_kernels(x: Tensor) -> bool:
    """Unlike a DTensor, say. Subclasses of Parameter do, as their data is a plain tensor."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) or type(x.detach()) is Tensor
    return (is_plain and has_plain_storage(x)) or is_sparse(x)


def _count(steps: float, device: torch.device | str) -> Tensor:
    return torch.full((), steps, dtype=torch.float32 if steps < 2**24 else torch.float64, device=device)


def _counts_on(state: dict[str, Any], device: torch.device) -> bool:
    return isinstance(step := state.get("step"), Tensor) and step.device == device


class FusedOptimizer(Optimizer):
    _twin: ClassVar[type[Optimizer]]
    # GradScaler then leaves unscaling to the step, which unlike `unscale_` accepts float16 gradients.
    _step_supports_amp_scaling = True
    _counts_steps: ClassVar[bool] = True
    _prepared: PreparedStep | None = None

    def __init__(self, params: Any, stochastic_rounding: bool, **options: Any) -> None:
        """`foreach` and `fused` choose among the twin's kernels, so they make no difference here."""
        if options.get("differentiable"):
            raise NotImplementedError(f"{type(self).__name__}: differentiable=True is not supported")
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

    def _rule(self, p: Tensor, group: Group) -> tuple[Rule, tuple[str, ...]]:
        """And the names of its states. It is called as rule(g, p, *states, scale, *scalars)."""
        raise NotImplementedError

    def _scalars(self, group: Group, step: Scalar, is_first: bool) -> tuple[Scalar, ...]:
        """Options may be 0-D tensors, and `step` a vector."""
        raise NotImplementedError

    def _first_step_differs(self, group: Group) -> bool:
        """From a later step on a state of initial values, as a step that the device skips leaves it."""
        return False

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

    def _check_repeatable(self, p: Tensor, group: Group, state: dict[str, Any], kind: _Class) -> None:
        """A replayed CUDA graph repeats the numbers that the host worked out during the capture."""
        if kind.is_first or (kind.device and self._counts_steps and not _counts_on(state, kind.device)):
            problem = "it would make the state anew; take a step before the capture"
        elif group["stochastic_rounding"] and p.dtype in HALF:
            problem = "it would repeat the draws of stochastic rounding; step outside the graph"
        elif not kind.device and len(set(_numbers.on_host(self, group, (0, 1), False, 1.0))) > 1:
            remedy = "pass capturable=True" if "capturable" in group else "make lr a tensor on the GPU"
            problem = f"the update depends on the number of steps; {remedy}, or step outside the graph"
        else:
            return
        raise RuntimeError(f"{type(self).__name__}: a CUDA graph cannot replay this step, as {problem}")

    def _work(self, p: Tensor, grad: Tensor, number: int, scaling: Scaling) -> tuple[_Class, _Work]:
        group, target = self.param_groups[number], Target(p, grad, self._has_state_by_row(p))
        dense, state, (rule, names) = target.dense, dict(self.state.get(p, {})), self._rule(p, group)
        self._check_state(p, state)
        if target.sparse is not None:
            state = _sparse_parameters.state_as_values(target.sparse, state)
        counts_there = dense.is_cuda and _counts_on(state, dense.device)
        device = dense.device if counts_there or needs_device(group, scaling, dense.device) else None
        kind = _Class(number, device, any(state.get(name) is None for name in names))
        if streams.is_capturing(dense.device):
            self._check_repeatable(p, group, state, kind)
        for name in names:
            if state.get(name) is None:
                state[name] = self._new_state(p, dense, group)
            elif state[name].device != dense.device:  # the model was moved
                state[name] = state[name].to(dense.device)
        if device and self._counts_steps and not _counts_on(state, device):
            state["step"] = _count(float(state.get("step", 0)), device)
        seed = None
        if group["stochastic_rounding"] and dense.dtype in HALF:
            seed = int(torch.randint(2**31, (), device="cpu"))
        tables = target.tables([state[name] for name in names])
        if target.sparse is not None:
            state = _sparse_parameters.state_as_sparse(target.sparse, state)
        return kind, _Work(target, grad, rule, names, Update(target.terms, tables, (), seed), state)

    def _device_can_skip(self) -> bool:
        return all(
            runs_triton(p.device)
            and suits_kernels(p)
            and suits_kernels(p.grad)
            and not (self._first_step_differs(group) and not self.state.get(p))
            for group in self.param_groups
            for p in group["params"]
            if p.grad is not None
        )

    def _scaling(self) -> Scaling | None:
        """None if GradScaler found an infinity, and the host knows it."""
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None and grad_scale is None:
            return _UNSCALED
        if isinstance(found_inf, Tensor) and runs_triton(found_inf.device) and self._device_can_skip():
            if isinstance(grad_scale, Tensor) and grad_scale.device == found_inf.device:
                return Scaling(grad_scale.double().reciprocal().reshape(()), found_inf.reshape(()))
            return Scaling(1.0 if grad_scale is None else 1 / float(grad_scale), found_inf.reshape(()))
        return None if found_inf else Scaling(1.0 if grad_scale is None else 1 / float(grad_scale))

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Bad input raises before any is changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (scaling := self._scaling()) is None:
            return loss
        prepared = self._prepared
        if prepared is None or (steps := prepared.steps(self, scaling)) is None:
            prepared, steps = PreparedStep(self.param_groups), []
        if prepared.others:
            with torch.no_grad():
                self._update(prepared, scaling)
        for step in steps:
            step()
        self._prepared = prepared
        return loss

    def _update_with_torch(self, parameters: list[Tensor], group: Group) -> None:
        """The twin's own step on our state, without its hooks."""
        twin = object.__new__(self._twin)
        capturable = {"capturable": False} if parameters and parameters[0].is_cpu else {}  # which it refuses
        vars(twin).update(vars(self), param_groups=[{**group, **capturable, "params": parameters}])
        inspect.unwrap(self._twin.step)(twin)

    def _with_scalars(self, kind: _Class, works: list[_Work], scaling: Scaling) -> list[Update]:
        group, taken = self.param_groups[kind.group], [work.state.get("step", 0) for work in works]
        if kind.device:
            scaling = scaling.to(kind.device)
            scalars = _numbers.on_device(self, group, taken, kind.is_first, scaling.scale, kind.device)
        else:
            scalars = _numbers.on_host(self, group, list(map(float, taken)), kind.is_first, scaling.scale)
        return [w.update._replace(scalars=x, skip=scaling.skip) for w, x in zip(works, scalars, strict=True)]

    def _finish(self, kind: _Class, works: list[_Work], scaling: Scaling) -> None:
        scaling = scaling.to(kind.device) if kind.device else scaling
        if kind.device and self._counts_steps:
            _numbers.count_step([work.state["step"] for work in works], scaling.skip)
        for target, grad, *_, state in works:
            target.finish()
            if not kind.device and self._counts_steps:
                state["step"] = _count(float(state.get("step", 0)) + 1, "cpu")
            if state:
                self.state[target.parameter].update(state)
            if scaling.scales:
                grad.mul_(scaling.scale)  # as GradScaler leaves it after any other optimizer

    def _update(self, prepared: PreparedStep, scaling: Scaling) -> None:
        """Of the parameters that are not prepared. Afterwards the plain ones are."""
        for_torch: dict[int, list[Tensor]] = defaultdict(list)
        classes: dict[_Class, list[_Work]] = defaultdict(list)
        for p, number in prepared.others.items():
            if (grad := p.grad) is None:
                continue
            if is_sparse(grad) or is_sparse(p) or (suits_kernels(p) and suits_kernels(grad)):
                kind, work = self._work(p, grad, number, scaling)
                classes[kind].append(work)
            elif self.param_groups[number]["stochastic_rounding"] and p.dtype in HALF:
                raise NotImplementedError(
                    f"{type(self).__name__}: stochastic_rounding needs plain tensors, not a "
                    f"{type(p).__name__} with a {type(grad).__name__} gradient; turn it off there"
                )
            else:
                for_torch[number].append(p)
        updates: dict[Rule, list[Update]] = defaultdict(list)
        direct: dict[tuple[Any, ...], dict[Tensor, Update]] = defaultdict(dict)
        for kind, works in classes.items():
            for work, update in zip(works, self._with_scalars(kind, works, scaling), strict=True):
                updates[work.rule].append(update)
                target = work.target
                if update.seed is None and (target.is_direct or target.is_table):
                    alike = kind_of(update) if target.is_direct else kind_of_tables(update)
                    direct[kind.group, kind.device, work.rule, alike][target.parameter] = update
        for number, parameters in for_torch.items():
            for p in parameters if scaling.scales else ():
                p.grad.mul_(scaling.scale)  # type: ignore[union-attr]
            self._update_with_torch(parameters, self.param_groups[number])
        for rule, batch in updates.items():
            update_rows(rule, batch)
        for kind, works in classes.items():
            self._finish(kind, works, scaling)
        for (number, device, *_), members in direct.items():
            prepared.add(self, number, device, members)

    def _loaded(self, p: Tensor, group: Group, name: str, x: Any) -> Any:
        if name == "step":
            return _count(float(x), p.device if group.get("capturable") and p.is_cuda else "cpu")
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
                        loaded[p] = {name: self._loaded(p, groups[-1], name, x) for name, x in state.items()}
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
