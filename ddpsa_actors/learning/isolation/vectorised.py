"""Calls code that is written for one record on many at once, by `torch.vmap`.

The code sees a single record, and fails if it branches on that record's values, whatever they are. So it can neither
mix records nor let one choose the path. Autograd follows the whole batch underneath, in one ordinary backward pass.
"""

import dis
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count, pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as batching
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.kept_state import WriteGuard

_CONSTANTS = str, int, float, torch.dtype, torch.device
_TRUSTED = sys.stdlib_module_names | {"ddpsa_actors", "peft", "torch", "transformers"}


class NeedsLoop(Exception):
    """The code cannot take all records at once. The message says what stands in the way."""


class Vectoriser(TorchFunctionMode):
    """It runs one function under `vmap`, and stands in for the operations that `vmap` lacks or gets wrong."""

    def __init__(
        self, records: int, draws: Draws | None = None, read_only: Iterable[Tensor] = (), is_exported: bool = False
    ) -> None:
        """With `is_exported`, libraries are told to take the paths that they keep for graph capture."""
        super().__init__()
        self._records, self._draws, self._is_exported = records, draws, is_exported
        self._guard, self._level, self._dropouts = WriteGuard(read_only), 0, count()
        self._failure: Exception | None = None
        self._entry: FrameType | None = None
        self.looks_for_handlers = True
        """One pass is enough to find them, since every pass runs the same code."""

    def __call__(self, function: Callable[..., Any], *batches: Any) -> Any:
        """Returns the function's answers, with a first axis of records added to each tensor.

        An object that torch cannot look into, such as a language model's cache, comes back as None.
        """
        layouts = []

        def of_one(*record: Any) -> list[Tensor]:
            self._level, self._entry = batching.current_level(), sys._getframe()
            with _without_shortcuts(self._is_exported), self:
                answer = function(*record)
            self._entry = None
            if self._failure:  # The function caught it, which it would not have needed to for one record.
                raise self._failure
            layouts.append(tree_flatten(answer))
            return [each for each in layouts[0][0] if isinstance(each, Tensor)]

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            tensors = iter(torch.vmap(of_one, randomness="different")(*batches))
        leaves, structure = layouts[0]
        leaves = [next(tensors) if isinstance(each, Tensor) else constant(each) for each in leaves]
        return tree_unflatten(leaves, structure)

    def on_all(self, function: Callable[..., Any], *values: Tensor) -> Any:
        """Calls one of our own functions on all records' values at once. It must treat each row alone."""
        if batching.maybe_current_level() != self._level:
            raise NeedsLoop("a transform of torch.func over its own layers")
        with torch._C.DisableTorchFunction():
            rows = [batching._remove_batch_dim(each, self._level, self._records, 0) for each in values]
            try:
                with temporarily_pop_interpreter_stack():
                    found = function(*rows)
            except Exception as error:
                self._failure = error
                raise
            if isinstance(found, Tensor):
                return batching._add_batch_dim(found, 0, self._level)
            return tree_map_only(Tensor, lambda each: batching._add_batch_dim(each, 0, self._level), found)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if self.looks_for_handlers:
                self._require_no_handler()
            self._guard.require_no_write(func, args, kwargs or {})
            if replacement := _REPLACEMENTS.get(func):
                return replacement(self, func, *args, **(kwargs or {}))
            return func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            if not isinstance(error, AttributeError | TypeError):  # Python itself tries one form after another.
                self._failure = error
            raise

    def _require_no_handler(self) -> None:
        """An operation can fail for one record's values, and code that catches that would take all another way."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame is not self._entry:
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _TRUSTED and _catches(frame.f_code):
                raise NeedsLoop(f"an `except` in {frame.f_code.co_qualname}")
            frame = frame.f_back

    def _linear(self, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """`vmap` would add the bias in a pass of its own."""
        if _differs_by_record(weight, bias) or not _differs_by_record(input):
            return func(input, weight, bias)
        return self.on_all(lambda rows: func(rows, weight, bias), input)

    def _addmm(self, func: Any, input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
        if options or input.ndim != 1:
            return func(input, mat1, mat2, **options)
        return self._linear(functional.linear, mat1, mat2.mT, input)

    def _layer_norm(self, func: Any, input: Tensor, normalized_shape: Any, **options: Any) -> Any:
        if _differs_by_record(*options.values()) or input.ndim < len(normalized_shape):
            return func(input, normalized_shape, **options)
        return self.on_all(lambda rows: func(rows, normalized_shape, **options), input)

    def _embedding(self, func: Any, input: Tensor, weight: Tensor, **options: Any) -> Any:
        """Given a table for each record, `vmap` joins them into one.

        It then spares the padding's row only in the first, and a token past the end finds the next record's table.
        """
        if not _differs_by_record(weight):
            return func(input, weight, **options)
        rows = len(weight)
        self.on_all(lambda tokens: func(tokens, tokens.new_zeros(rows, 1, dtype=torch.float32)), input)
        found = func(input, weight, **options | {"padding_idx": None, "sparse": False})
        if (padding := options.get("padding_idx")) is None:
            return found
        return torch.where((input == padding % rows)[..., None], found.detach(), found)

    def _bare_embedding(self, func: Any, weight: Tensor, indices: Tensor, padding_idx: int = -1, *rest: bool) -> Any:
        options = dict(zip(("scale_grad_by_freq", "sparse"), rest, strict=False))
        padding = None if padding_idx < 0 else padding_idx
        return self._embedding(functional.embedding, indices, weight, padding_idx=padding, **options)

    def _multi_head_attention(self, func: Any, *arguments: Any, **options: Any) -> Any:
        """Nothing stands in for what it calls, and `vmap` would run the fused kernel once for each record."""
        with sdpa_kernel(SDPBackend.MATH):
            return func(*arguments, **options)

    def _dropout(self, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        draws, call = self._draws, next(self._dropouts)
        if not (draws and training and 0 < p < 1 and input.numel()):
            return func(input, p, training, inplace)
        dropped = self.on_all(lambda rows: draws.dropped(rows, p, call), input)
        return input.copy_(dropped) if inplace else dropped

    def _attention(
        self,
        func: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        """`vmap` has no rule for the fused kernel, and torch's dropout inside it would go by a record's place."""
        if not query.ndim == key.ndim == value.ndim == 4 or len({len(query), len(key), len(value)}) > 1:
            return func(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if dropout_p and not options.get("enable_gqa"):
            weights = _attention_weights(query, key, attn_mask, is_causal, options.get("scale"))
            return self._dropout(functional.dropout, weights, dropout_p) @ value
        masks = [] if attn_mask is None else [attn_mask[(None,) * (4 - attn_mask.ndim)].expand(len(query), -1, -1, -1)]

        def attended(*rows: Tensor) -> Tensor:
            folded = [each.flatten(0, 1) for each in rows]
            return func(*folded, dropout_p=dropout_p, is_causal=is_causal, **options).unflatten(0, rows[0].shape[:2])

        return self.on_all(attended, query, key, value, *masks)

    def _recurrent(self, func: Any, input: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
        """`vmap` has no rule for these. All records' sequences make one batch."""
        if not isinstance(options[-1], bool) or input.ndim != 3 or _differs_by_record(*weights):
            return func(input, hx, weights, *options)
        is_lstm, axis = not isinstance(hx, Tensor), 0 if options[-1] else 1

        def stepped(sequences: Tensor, *first: Tensor) -> Any:
            states = [folded(each, 1).contiguous() for each in first]
            outputs, *last = func(folded(sequences, axis), states if is_lstm else states[0], weights, *options)
            return unfolded(outputs, axis, self._records), *(unfolded(each, 1, self._records) for each in last)

        return self.on_all(stepped, input, *(hx if is_lstm else [hx]))

    def _cell(self, func: Any, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
        """`vmap` has no rule for a recurrent cell, or runs it once for each record."""
        (b_ih, b_hh, *_), hidden = (*biases, None, None), hx if isinstance(hx, Tensor) else hx[0]
        of_input, of_state = functional.linear(input, w_ih, b_ih), functional.linear(hidden, w_hh, b_hh)
        if func is torch.lstm_cell:
            return lstm_step(of_input + of_state, hx[1])
        if func is torch.gru_cell:
            return gru_step(of_input, of_state, hidden)
        return (torch.tanh if func is torch.rnn_tanh_cell else torch.relu)(of_input + of_state)

    def _blank(self, func: Any, *arguments: Any, **options: Any) -> Any:
        """Code fills such a tensor in place, step by step, so each record needs its own."""
        blank = func(*arguments, **options)
        is_filled_later = blank.ndim > 1 and not (self._is_exported or blank.requires_grad or blank.is_sparse)
        return self.on_all(torch.clone, blank) if is_filled_later else blank

    def _requires_grad(self, func: Any, tensor: Tensor) -> Any:
        """`vmap` always says no, so code would silently leave out a hook that it has for the backward pass."""
        return func(batching.get_unwrapped(tensor) if _differs_by_record(tensor) else tensor)

    def _grad_fn(self, func: Any, tensor: Tensor) -> Any:
        if _differs_by_record(tensor):
            raise NotImplementedError("it reaches into the backward pass")
        return func(tensor)

    def _rand(self, func: Any, *arguments: Any, **options: Any) -> Any:
        """A library tosses one coin for the whole batch to skip a layer, and that coin reads no record."""
        if self._is_exported and len(arguments) == 1 and arguments[0] in ([], ()):
            with temporarily_pop_interpreter_stack():
                return func(*arguments, **options)
        return func(*arguments, **options)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: Vectoriser._linear,
    torch.addmm: Vectoriser._addmm,
    functional.layer_norm: Vectoriser._layer_norm,
    functional.embedding: Vectoriser._embedding,
    functional.dropout: Vectoriser._dropout,
    functional.scaled_dot_product_attention: Vectoriser._attention,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), Vectoriser._recurrent),
    **dict.fromkeys((torch.zeros, torch.empty), Vectoriser._blank),
    **dict.fromkeys((torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), Vectoriser._cell),
    torch.embedding: Vectoriser._bare_embedding,
    functional.multi_head_attention_forward: Vectoriser._multi_head_attention,
    Tensor.requires_grad.__get__: Vectoriser._requires_grad,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__: Vectoriser._grad_fn,  # type: ignore[union-attr]
    torch.rand: Vectoriser._rand,
}


@contextmanager
def _without_shortcuts(is_exported: bool) -> Iterator[None]:
    """Torch's and Hugging Face's transformers look at the values of a mask, to save work where it hides nothing."""
    was_compiling, had_fast_path = torch.compiler.is_compiling(), torch.backends.mha.get_fastpath_enabled()
    torch.compiler._is_compiling_flag = was_compiling or is_exported
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


@lru_cache(maxsize=4096)
def _catches(code: CodeType) -> bool:
    """Says whether the function has an `except`, with a type or bare."""
    steps = [each.opname for each in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in steps or ("PUSH_EXC_INFO", "POP_TOP") in pairwise(steps)


def constant(leaf: object) -> object:
    """Returns a part of a model's answer that is no tensor, or None if it could hold one."""
    return leaf if isinstance(leaf, _CONSTANTS) else None


def lstm_step(gates: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an LSTM's next hidden state and its next memory."""
    admit, forget, new, emit = gates.chunk(4, 1)
    memory = torch.addcmul(forget.sigmoid() * memory, admit.sigmoid(), new.tanh())
    return emit.sigmoid() * memory.tanh(), memory


def gru_step(of_input: Tensor, of_state: Tensor, hidden: Tensor) -> Tensor:
    (reset_in, update_in, new_in), (reset, update, new) = of_input.chunk(3, 1), of_state.chunk(3, 1)
    new = torch.addcmul(new_in, (reset_in + reset).sigmoid(), new).tanh()
    return torch.addcmul(new, (update_in + update).sigmoid(), hidden - new)


def folded(rows: Tensor, axis: int) -> Tensor:
    """Merges the axis of records into the axis on which each record has a batch of its own."""
    return rows.movedim(0, axis).flatten(axis, axis + 1)


def unfolded(values: Tensor, axis: int, records: int) -> Tensor:
    return values.unflatten(axis, (records, -1)).movedim(axis, 0)


def _differs_by_record(*values: object) -> bool:
    return any(isinstance(each, Tensor) and batching.is_batchedtensor(each) for each in values)


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    scores = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -math.inf)
    # As in torch's own kernel, a position that may attend to nothing gets zeros.
    is_blind = mask.isneginf().all(-1, keepdim=True)
    return (scores + mask.masked_fill(is_blind, 0)).softmax(-1) * ~is_blind
