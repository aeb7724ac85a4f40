"""What can go wrong in a read, as the kernels report it."""

from enum import IntEnum


class FaultCode(IntEnum):
    NONE = 0
    OUTSIDE = 1
    SHRANK = 2
    BACKWARDS = 3
    SIZES = 4


_REASONS = {
    FaultCode.OUTSIDE: "its offsets point past the end of the file",
    FaultCode.SHRANK: "the file shrank, changed or became unreadable while it was open",
    FaultCode.BACKWARDS: "its offsets run backwards",
    FaultCode.SIZES: "the sizes of its columns do not add up to its length",
}


class ReadFault(Exception):
    """Item `item` of a read is damaged. The caller knows which file and row that is."""

    def __init__(self, fault: int, item: int) -> None:
        super().__init__(_REASONS[FaultCode(fault)])
        self.fault = FaultCode(fault)
        self.item = item
