"""Proposes draft tokens by prompt lookup: it finds a sequence's last tokens earlier in itself."""

from treadle.engine.speculation.acceptance import AcceptanceRate

MAX_NGRAM = 8  # tokens that are searched for. A match grows past this while it stays right
MAX_MATCH_LENGTH = 63  # longer matches count as this long


class NgramProposer:
    """Proposes the tokens that followed the latest longest match of one sequence's last tokens.

    It checks its first guess against every new token, drafted or not, so it learns at no cost how
    far to trust a match of each length.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # for str.rfind, which needs no index
        # By the bit length of a match's length.
        self._rates = [AcceptanceRate(n / (n + 3)) for n in (0, 1, 2.5, 5, 11, 24, 48)]
        self._match_length = self._match_end = 0
        self._find_match()

    def extend(self, tokens: list[int]) -> None:
        """Append the sequence's new tokens, and follow the match or find another."""
        for character in map(chr, tokens):
            was_right = bool(self._match_length) and self._text[self._match_end] == character
            self._rates[self._match_length.bit_length()].record(was_right)
            self._text += character
            if was_right:
                self._match_end += 1
                self._match_length = min(self._match_length + 1, MAX_MATCH_LENGTH)
            else:
                self._find_match()

    def acceptance_probs(self, max_tokens: int, min_prob: float) -> list[float]:
        """Return, for each token that it could propose, the probability that it is accepted.

        That needs all those before it to be right too. The list stops short of `min_prob`.
        """
        probs: list[float] = []
        prob, first = 1.0, self._match_length
        for length in range(first, first + max_tokens if first else 0):
            prob *= self._rates[min(length, MAX_MATCH_LENGTH).bit_length()].value
            if prob < min_prob:
                break
            probs.append(prob)
        return probs

    def propose(self, num_tokens: int) -> list[int]:
        """Return the tokens that follow the match, repeated if the sequence ends too soon."""
        following = self._text[self._match_end : self._match_end + num_tokens]
        return [ord(following[i % len(following)]) for i in range(num_tokens)]

    def _find_match(self) -> None:
        """Find the latest of the longest earlier occurrences of the sequence's last tokens."""
        text = self._text
        self._match_length, self._match_end = 0, len(text) - 1
        for length in range(1, min(MAX_NGRAM, len(text)) + 1):
            if (start := text.rfind(text[-length:], 0, self._match_end)) < 0:
                return
            self._match_length, self._match_end = length, start + length
