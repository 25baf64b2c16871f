"""Concept names, for the captioning plugins that take a tagger's run as `concepts=@RUN`."""

from clefkit.api import FinishedRun, Reporter, UsageError


def concept_names(
    tagger: FinishedRun, reporter: Reporter, *, option: str = "concepts"
) -> dict[str, str]:
    """Return the names of the run's concepts. Call it in `prepare` too, to fail before training."""
    if tagger.task != "concepts":
        raise UsageError(f"{option}={tagger} must name a run of taggers, but it writes captions.")
    data = tagger.data
    if not data.names:
        raise UsageError(
            f"{option}={tagger} needs the concepts' names, but that run's data has no table of "
            "them, such as cui_mapping.csv. Add one, and build that run again."
        )
    if nameless := len(set(data.concepts) - set(data.names)):
        reporter.warn(f"{nameless:,} of the concepts of {tagger} have no name, and are left out.")
    return dict(data.names)
