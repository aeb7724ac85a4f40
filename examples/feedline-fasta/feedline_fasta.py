"""FASTA files for feedline. A row is a line that begins with ">" and names a sequence, and then that sequence."""

from feedline.sources import Format, SpanSource


class FastaSource(SpanSource):
    columns = ("name", "sequence")

    def __init__(self, files, columns, cache, *, upper=False):
        super().__init__(files, columns, cache)
        self.upper = upper

    def find_spans(self, file):
        start, position = None, 0
        for line in file:
            if line.startswith(b">"):
                if start is not None:
                    yield start, position
                start = position
            elif start is None and line.strip():
                raise ValueError("it does not begin with '>', as a FASTA file does")
            position += len(line)
        if start is not None:
            yield start, position

    def decode(self, data):
        name, *lines = data.decode().splitlines()
        sequence = "".join(lines)
        return {"name": name[1:], "sequence": sequence.upper() if self.upper else sequence}


FASTA = Format("fasta", FastaSource, suffixes=(".fasta", ".fa"), title="FASTA")
