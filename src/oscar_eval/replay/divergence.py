"""KL between two predictions of which only the likeliest tokens are known, as a server gives them."""

import math
from collections.abc import Iterable

TOP = 20  # the most that OpenAI's API, and vLLM by default, give
_LEAST = 1e-7  # what float32 leaves of 1 minus a sum is rounding below this

Top = dict[str, float]  # the probability of each of the likeliest tokens


def probabilities(logprobs: Iterable[tuple[str, float | None]]) -> Top:
    """Without the tokens that are ruled out, or whose figure is no number."""
    found = {token: math.exp(min(value, 0)) for token, value in logprobs if value is not None}
    return {token: float(f"{value:.7g}") for token, value in found.items() if value > 0}


def kl(reference: Top, other: Top) -> float:
    """The least KL(reference ‖ other), in nats, that these lists allow. So it never overstates the whole vocabulary's.

    Tokens in both lists are compared one by one, and the rest as one lump. A token that only the reference lists can
    be no likelier in `other` than the last one there, and leaves the lump if its share of the lump would be.
    """
    pairs = [(p, other[token]) for token, p in reference.items() if token in other]
    p_rest, q_rest = 1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)
    cap = min(other.values(), default=_LEAST)
    for p in sorted((p for token, p in reference.items() if token not in other), reverse=True):
        if p * q_rest <= cap * p_rest:
            break
        pairs.append((p, cap))
        p_rest, q_rest = p_rest - p, q_rest - cap
    pairs.append((max(p_rest, _LEAST), max(q_rest, _LEAST)))
    # The terms q − p sum to 0. With them each term is at least 0, so that rounding in a sum cannot pass for KL.
    return sum(max(0.0, p * math.log(p / q) + q - p) for p, q in pairs)
