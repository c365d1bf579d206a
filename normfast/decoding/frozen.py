"""What a frozen model keeps between calls."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from normfast.decoding.decoder import Decoder
from normfast.decoding.prefixes import PrefixCache
from normfast.models.fingerprint import fingerprint
from normfast.models.structure import token_tables
from normfast.models.ways import Way


@dataclass
class _Kept:
    fingerprint: Hashable
    prefixes: PrefixCache
    decoders: dict[str, Decoder] = field(default_factory=dict)  # by way, with their CUDA graphs


class Frozen:
    """The caches are cleared when a change of the model is detected. A copy starts with none.

    It needs no lock: threads that find a change at once each start a cache, and one of those stays.
    """

    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._kept: _Kept | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.cache_bytes,)

    def drop(self) -> None:
        self._kept = None

    def _current(self, model: Any) -> _Kept:
        state = fingerprint(model)
        if (kept := self._kept) is None or kept.fingerprint != state:
            kept = self._kept = _Kept(state, PrefixCache(self.cache_bytes, token_tables(model)))
        return kept

    def prefixes(self, model: Any) -> PrefixCache:
        return self._current(model).prefixes

    def prepare(self, model: Any, way: Way) -> tuple[Decoder, PrefixCache]:
        """Return the decoder and the prefix cache for a call in the packed or the native way."""
        kept = self._current(model)
        if (decoder := kept.decoders.get(way.name)) is None:
            decoder = Decoder(model, way)
            if decoder.keep_graphs(is_frozen=True):
                decoder = kept.decoders.setdefault(way.name, decoder)
        return decoder, kept.prefixes


def prepare(model: Any, way: Way, frozen: Frozen | None) -> tuple[Decoder, PrefixCache | None]:
    """Return a call's decoder, and the model's prefix cache if it is frozen and can use one."""
    if frozen is not None and way.name != "general":
        return frozen.prepare(model, way)
    if frozen is not None and way.modified:
        frozen.drop()
    return Decoder(model, way), None
