"""Counter-based random numbers: the value at any index is computed without generating the earlier ones."""

import hashlib
from collections.abc import Iterator

_UINT64_MASK = (1 << 64) - 1


def _mix_bits(value: int) -> int:
    """Apply the SplitMix64 finaliser."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _UINT64_MASK
    return value ^ value >> 31


class Dice:
    """A seeded generator. Each `purpose` is an independent sequence, so adding one never changes another."""

    def __init__(self, seed: str) -> None:
        self.seed = seed
        self._keys: dict[str, int] = {}

    def _get_key(self, purpose: str) -> int:
        if purpose not in self._keys:
            self._keys[purpose] = int.from_bytes(hashlib.sha256(f"{self.seed}/{purpose}".encode()).digest()[:8])
        return self._keys[purpose]

    def roll(self, purpose: str, index: int, sides: int) -> int:
        return _mix_bits(self._get_key(purpose) + index * 0x9E3779B97F4A7C15 & _UINT64_MASK) % sides

    def shuffled(self, purpose: str, index: int, count: int) -> int:
        """Return the image of `index` under a permutation of range(count): a Feistel network with cycle walking."""
        key, half_bits = self._get_key(purpose), ((count - 1).bit_length() + 1) // 2
        half_mask = (1 << half_bits) - 1
        while True:
            left, right = index >> half_bits, index & half_mask
            for round_key in range(key, key + 4):
                left, right = right, left ^ _mix_bits(round_key ^ right << 8 & _UINT64_MASK) & half_mask
            index = left << half_bits | right
            if index < count:
                return index

    def spread(self, purpose: str, count: int) -> Iterator[int]:
        """Yield range(count) in bit-reversal order from a uniform random offset, so every prefix is evenly spaced."""
        bit_count, offset, visited_indices = (count - 1).bit_length(), self.roll(purpose, 0, max(count, 1)), set()
        for step in range(1 << bit_count if count else 0):
            index = (int(f"{step:0{bit_count}b}"[::-1], 2) * count >> bit_count) + offset
            if index not in visited_indices:
                visited_indices.add(index)
                yield index % count
