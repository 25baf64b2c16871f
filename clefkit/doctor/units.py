"""Memory is given in GiB, as torch's errors and nvidia-smi count it."""

GIB = 2**30


def gibibytes(size: float) -> str:
    return f"{size / GIB:.{2 if size < GIB else 1}f} GiB"
