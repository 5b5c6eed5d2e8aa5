"""Compiles a grammar with llguidance, and follows it with a mask on each token."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from inferq.protocol.bodies.structured import Structure
from inferq.protocol.fields import invalid
from worker.engine.sequence import Constraint, ConstraintError, Lookahead
from worker.requests.constraints.grammar_tokens import GrammarTokens
from worker.requests.constraints.messages import NO_TEXT, reason
from worker.requests.constraints.numbers import NumberLimit
from worker.requests.constraints.schemas import json_rule, regex_rule
from worker.requests.text.vocabulary import Vocabulary

_KEPT_GRAMMARS = 32
_MAX_PARSER_ITEMS = 10_000
"""Enough for an object that has as many properties as it may, all optional."""
_SPELLED_BYTES = 32
"""How much fixed text is tokenised at once. A draft takes only the first token of it."""
# Where the text is fixed, the model still chooses how to cut it into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class Grammars:
    """`starts_text` says that the output's first token is decoded with `first_token_bytes`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def compile(self, structure: Structure, starts_text: bool = False) -> Callable[[], Constraint]:
        lark = f"start: {structure_rule(structure)}"
        return self.compile_lark(lark, structure.param, starts_text, structure.kind == "json")

    def compile_lark(
        self, lark: str, param: str, starts_text: bool = True, is_json: bool = True
    ) -> Callable[[], Constraint]:
        """With `is_json` it has rules from `json_rule`, perhaps with other text around them."""
        compiled = self._compiled(lark, starts_text)
        if isinstance(compiled, str):
            raise invalid(param, compiled)
        return partial(_Constraint, compiled, is_json)

    def _compile(self, lark: str, starts_text: bool) -> "_Grammar | str":
        """A fault is returned, to be cached too: every line of a batch may repeat it."""
        if isinstance(self._tokens, str):
            return self._tokens
        try:
            return _Grammar(self._tokens, _OPTIONS + lark, starts_text)
        except ConstraintError as error:
            return str(error)

    @cached_property
    def _tokens(self) -> GrammarTokens | str:
        try:
            return GrammarTokens(self._vocabulary)
        except ValueError as error:
            return f"this model's tokenizer does not support structured output ({error})"


def structure_rule(structure: Structure) -> str:
    """The body of a rule. Lines that define its terminals may follow it."""
    match structure.kind:
        case "json":
            return json_rule(structure.value, structure.param)
        case "regex":
            return regex_rule(structure.value, structure.param)
        case "choice":
            # As one terminal they make a trie, where rules would each be tracked by the parser.
            options = (json.dumps(option, ensure_ascii=False) for option in structure.value)
            return "CHOICE\nCHOICE: " + " | ".join(options).replace("\x7f", "\\u007f")


class _Grammar:
    """What all the choices of all requests for one grammar share.

    Copies of a matcher share its lexer, which gains states as they go. Once the lexer has run past
    a limit, every copy fails.
    """

    def __init__(self, tokens: GrammarTokens, lark: str, starts_text: bool) -> None:
        self.tokens, self._lark = tokens, lark
        self.matcher = self.new_matcher()
        self.shortened = tokens.shortened if starts_text else {}
        first = _matcher(tokens.first_tokenizer, lark) if self.shortened else self.matcher
        self.first_mask, self.complete = _next_tokens(first.deep_copy(), tokens)
        if not self.complete:
            # A lone space, of which nothing is left, is how SentencePiece starts a number.
            self.first_mask[[token for token, left in self.shortened.items() if not left]] = True
        if not self.first_mask.any():
            raise ConstraintError("it allows only an empty text, and this model has no EOS token")

    def new_matcher(self) -> LLMatcher:
        """With a lexer of its own."""
        return _matcher(self.tokens.tokenizer, self._lark)

    @cached_property
    def draft_matcher(self) -> LLMatcher:
        """Looking far ahead can run past a limit, so drafts have a lexer of their own."""
        return self.new_matcher()


class _Constraint:
    def __init__(self, grammar: _Grammar, is_json: bool) -> None:
        self._grammar = grammar
        self._numbers = NumberLimit(grammar.tokens.digits) if is_json else None
        self._matcher: LLMatcher | None = None
        self._consumed: list[int] = []
        self._draft_matcher: LLMatcher | None = None
        self._draft_consumed = 0
        self._mask = grammar.first_mask
        self.complete = grammar.complete

    def allowed(self) -> NDArray[np.bool_]:
        return self._mask

    def accept(self, token: int) -> None:
        grammar, tokens = self._grammar, [token]
        if token in grammar.tokens.eos_tokens and self._mask[token]:
            self.complete = True
            return
        if self._matcher is None:
            self._matcher = grammar.matcher.deep_copy()
            if token in grammar.shortened:
                tokens = grammar.tokens.bytewise(grammar.shortened[token])
        self._matcher.consume_tokens(tokens)
        self._consumed += tokens
        if self._numbers and token in grammar.tokens.markup:
            self._numbers.reset()
        elif self._numbers:
            self._numbers.read(grammar.tokens.vocabulary.token_bytes(token))
        try:
            self._mask, self.complete = self._next_tokens(self._matcher)
        except ConstraintError as error:
            raise ConstraintError(f"The structured output cannot go on: {error}.") from None

    def _next_tokens(self, matcher: LLMatcher) -> tuple[NDArray[np.bool_], bool]:
        """Other requests may have filled the shared lexer, so an error counts only on a new one."""
        grammar = self._grammar
        with suppress(ConstraintError):
            return _next_tokens(matcher, grammar.tokens, self._numbers)
        renewed = grammar.new_matcher()
        self._matcher = renewed.deep_copy()
        self._matcher.consume_tokens(self._consumed)
        allowed = _next_tokens(self._matcher, grammar.tokens, self._numbers)
        grammar.matcher = renewed
        return allowed

    def lookahead(self) -> Lookahead | None:
        matcher = self._draft_matcher or self._grammar.draft_matcher.deep_copy()
        matcher.consume_tokens(self._consumed[self._draft_consumed :])
        self._draft_matcher, self._draft_consumed = matcher, len(self._consumed)
        return None if matcher.is_error() else _Lookahead(matcher, self._grammar.tokens)


class _Lookahead:
    """Needs no mask, and so takes a few microseconds a token."""

    def __init__(self, matcher: LLMatcher, tokens: GrammarTokens) -> None:
        self._matcher, self._tokens = matcher.deep_copy(), tokens

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def fixed_tokens(self) -> list[int]:
        return self._tokens.longest_first(self._matcher.compute_ff_bytes()[:_SPELLED_BYTES])

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class IgnoreEos:
    """Structured text cannot go on after EOS, so EOS is put off while anything else may follow."""

    def __init__(self, constraint: Constraint, end_tokens: frozenset[int]) -> None:
        self._constraint = constraint
        self._end_tokens = list(end_tokens)

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._constraint.allowed()
        going_on = allowed.copy()
        going_on[self._end_tokens] = False
        return going_on if going_on.any() else allowed

    def accept(self, token: int) -> None:
        self._constraint.accept(token)

    @property
    def complete(self) -> bool:
        return self._constraint.complete

    def lookahead(self) -> Lookahead | None:
        return self._constraint.lookahead()


def _matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]}, ensure_ascii=False)
    limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    _check(matcher)
    if warnings := matcher.get_grammar_warnings():
        raise ConstraintError(reason(warnings[0]))
    return matcher


def _next_tokens(
    matcher: LLMatcher, tokens: GrammarTokens, numbers: NumberLimit | None = None
) -> tuple[NDArray[np.bool_], bool]:
    """[vocabulary]: the tokens that may come next. And whether only the end may."""
    may_end = matcher.is_accepting()
    bitmask = matcher.compute_bitmask()
    _check(matcher)
    mask = tokens.unpack(bitmask)
    if numbers and tokens.is_free_text(bitmask):
        numbers.reset()
    elif numbers:
        mask = numbers.narrow(mask, may_end)
    stuck = not mask.any()
    if stuck and not may_end:
        raise ConstraintError(NO_TEXT)
    mask[tokens.eos_tokens] = may_end
    return mask, stuck


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ConstraintError(reason(matcher.get_error()))
