from normfast.interrupts import uninterrupted

__all__ = ["uninterrupted"]
