"""Defines the base class of all messages between processes, and the one that reports a failure."""

import msgspec


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base class of all that a Channel carries.

    A message is encoded as an array: its tag, by default its class's name, and then its fields.
    """


class Failure(Message, tag="Failure"):
    """Tells the other end why the sender cannot go on, or refuses what it was asked.

    It is part of the hand-over's wire format, so its tag and its fields must stay as they are.
    """

    reason: str
