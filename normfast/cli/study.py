"""`normfast study`."""

import normfast
from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say, say_table
from normfast.out_of_memory import explain_out_of_memory
from normfast.report.study import formatted
from normfast.studies.config import StudyConfig


@flags_of(StudyConfig)
@explain_out_of_memory("in the study: lower --batch-size, --new-tokens or the number of beams")
def study(arguments: Arguments) -> None:
    """Compare decoding methods with human text."""
    record = normfast.study(**arguments)
    say_table(formatted(record["table"]))
    for row in record["tuned"]:
        edge = "" if row["within_range"] else ", at the end of its range"
        say(
            "{setting}={value} gives {perplexity:.2f}, against people's {human:.2f}".format_map(row)
            + edge
        )
    say(f"Report: {arguments['output_dir'] / 'report.html'}")
