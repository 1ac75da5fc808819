"""Drafts by finding the end of a sequence earlier in its own text."""

LONGEST_SEARCH = 8  # tokens. A match grows past this by coming true
LONGEST_MATCH = 63  # beyond which all count alike


class Chance:
    """How often a kind of guess has come true lately."""

    MEMORY = 0.96

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._weight = 3.0

    def count(self, hit: bool) -> None:
        self._weight = self._weight * self.MEMORY + 1
        self.value += (hit - self.value) / self._weight

    def fade(self) -> None:
        """So that what is no longer tried will be tried again."""
        self.value += (self._prior - self.value) / 100


class Lookup:
    """Its first guess is checked against every token, drafted or not, so it learns at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # for str.rfind, which needs no index
        self._chances = [Chance(length / (length + 3)) for length in (0, 1, 2.5, 5, 11, 24, 48)]
        self._length = self._next = 0  # of the match, and the position after it
        self._search()

    def extend(self, tokens: list[int]) -> None:
        for letter in map(chr, tokens):
            hit = bool(self._length) and self._text[self._next] == letter
            self._chances[self._length.bit_length()].count(hit)
            self._text += letter
            if hit:
                self._next, self._length = self._next + 1, min(self._length + 1, LONGEST_MATCH)
            else:
                self._search()

    def chances(self, most: int, least_chance: float) -> list[float]:
        """For each token that it could draft, that it and those before it are right."""
        chances, chance = list[float](), 1.0
        for length in range(self._length, self._length + most if self._length else 0):
            chance *= self._chances[min(length, LONGEST_MATCH).bit_length()].value
            if chance < least_chance:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        following = self._text[self._next : self._next + count]  # if it runs out, it is a loop
        return [ord(following[i % len(following)]) for i in range(count)]

    def _search(self) -> None:
        """Finds the latest of the longest matches."""
        text = self._text
        self._length, self._next = 0, len(text) - 1
        for length in range(1, min(LONGEST_SEARCH, len(text)) + 1):
            if (start := text.rfind(text[-length:], 0, self._next)) < 0:
                return
            self._length, self._next = length, start + length
