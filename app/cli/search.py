"""`classify search`: photos found by words or by an example, and copies."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..core.user_text import SURROGATE, count_of, printable, valid_text
from ..errors import ConfigError
from ..heads.registry import FLAGS
from .options import is_typed, model_options_but, option, zip_encoding_option

if TYPE_CHECKING:
    from ..config.settings import Settings
    from ..jobs.job_options import JobObserver
    from ..jobs.output.rows import Row
    from ..tools.search.library import Library

_FOR_A_MODEL = ("model", "min_score", "recipe", "providers", "precision", "decoder", "inputs", "output_name")


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--text", metavar="WORDS", help="Find the photos that these English words describe.")
@click.option("--like", metavar="PHOTO", help="Find the photos that are most like this one.")
@click.option("--duplicates", is_flag=True, help="Find copies: resized, saved again or in another format.")
@option("--files-from", metavar="LIST", help="Read more paths from this file, one on each line (- for standard input).")
@option("--exclude", metavar="GLOB", multiple=True, help="Skip files and folders named like '*.png'. Repeatable.")
@option("--archives", is_flag=True, help="Also read the zip and tar archives that lie in the folders.")
@zip_encoding_option
@option("--json", "as_json", is_flag=True, help="Print a line of JSON for each hit, or for each group of copies.")
@click.option("-0", "--null", is_flag=True, help="End each path with a NUL byte, for xargs -0.")
@option("--gallery", metavar="FILE.html", help="Also write a web page of the hits.")
@option("--overwrite", is_flag=True, help="Replace the --gallery file even if it is not a gallery.")
@model_options_but(
    *FLAGS,
    "classes",
    "labels",
    "activation",
    helps={
        "model": "A model that gives embeddings.  [default: google/siglip-base-patch16-224]",
        "prompt": "The sentence that --text goes into.  [default: This is a photo of {}.]",
        "top_k": "How many hits to show.  [default: 5, or every group of copies]",
        "min_score": "Leave out hits that score below X.",
    },
)
def command(
    settings: "Settings",
    paths: tuple[str, ...],
    text: str | None,
    like: str | None,
    duplicates: bool,
    as_json: bool,
    null: bool,
    **others: Any,
) -> int:
    """Find photos by words or by an example, or find copies. The first search reads every photo, and later ones only
    what is new or has changed. No photo is changed or deleted.

    \b
      classify search photos/ --text "a dog on a beach"
      classify search photos/ --like boat.jpg -k 40 --gallery boats.html
      classify search photos/ --duplicates
    """
    from ..jobs.job_options import JobOptions

    options = JobOptions(**others)
    if mistake := next(_mistakes(paths, options.files_from, text, like, duplicates, as_json and null), None):
        raise click.UsageError(mistake)
    # Finding copies takes many small products of matrices, between which the library's threads would only spin.
    if "numpy" not in sys.modules:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from ..config.settings import ZERO_SHOT_MODEL
    from ..jobs.gallery.page import check_destination
    from ..jobs.output.rows import Row
    from ..tools.search.duplicates import find_duplicates
    from ..tools.search.library import Library
    from .job_printing import Console

    if options.gallery:
        check_destination(options.gallery, options.overwrite)
    console = Console(None)
    library = Library(settings.for_embeddings(ZERO_SHOT_MODEL), paths, options, console)
    records: Sequence[object]
    if duplicates:
        groups = find_duplicates(library)[: settings.top_k if is_typed("top_k") else None]
        title, found = "Copies", f"{count_of(len(groups), 'group')} of copies"
        records = [{"sources": [*map(valid_text, group)]} for group in groups]
        sections = {f"Group {number}, best copy first": [*map(Row, group)] for number, group in enumerate(groups, 1)}
        lines = [path for group in groups for path in (*group, "")][:-1]
    else:
        from ..tools.search.ranking import by_example, by_text

        hits = by_example(library, like) if like else by_text(library, str(text).strip(), settings.models[0].prompt)
        title, found = f"Photos like {like}" if like else f"Photos of {text}", count_of(len(hits), "hit")
        records = [{"source": valid_text(hit.source), "score": hit.score} for hit in hits]
        sections = {"Best matches": [Row(hit.source, score_1=hit.score) for hit in hits]}
        lines = [hit.source for hit in hits]
    _summarise(library, found, console)
    try:
        _print([*map(json.dumps, records)] if as_json else lines, null)
    finally:
        if options.gallery:  # The page is written even if the reader has left.
            _write_gallery(options.gallery, title, sections, settings, console)
    return int(bool(library.indexed.failed))


def _mistakes(
    paths: Sequence[str], files_from: str | None, text: str | None, like: str | None, duplicates: bool, clash: bool
) -> Iterator[str]:
    """Yield a message for each way in which the options do not fit together."""
    if (text is not None) + (like is not None) + duplicates != 1:
        yield "say what to find, with one of --text WORDS, --like PHOTO and --duplicates."
    if not (paths or files_from):
        yield 'name the folder to search, as in `classify search photos/ --text "a dog"`.'
    if "-" in (*paths, like):
        yield "a search cannot read a photo from standard input; name a file, or list paths with --files-from -."
    if text is not None and (not any(map(str.isalnum, text)) or SURROGATE.search(text)):
        yield '--text takes words in UTF-8, as in --text "a dog on a beach".'
    if like is not None and (not like or os.path.isdir(like)):
        yield "--like takes one photo."
    if text is None and is_typed("prompt"):
        yield "--prompt words the sentence for --text; leave it out."
    if clash:
        yield "--json and --null are two ways to print; choose one."
    for parameter in click.get_current_context().command.params:
        if duplicates and parameter.name in _FOR_A_MODEL and is_typed(parameter.name):
            yield f"--duplicates uses no model; leave out {parameter.opts[-1]}."


def _summarise(library: "Library", found: str, console: "JobObserver") -> None:
    from ..sources.finding import describe_counts

    digests, failed, fresh = library.indexed
    for path, error in list(failed.items())[: int(console.failure_limit)]:
        console.failed(path, None, error)
    failures = f"; {len(failed):,} could not be read" if failed else ""
    console.note(f"Found {found} among {count_of(len(digests), 'photo')} ({fresh:,} newly indexed){failures}.")
    if library.passed_over:
        console.note(f"Passed over {describe_counts(library.passed_over)}.")


def _print(lines: Sequence[str], null: bool) -> None:
    """Print to a terminal what is safe to show, and to a pipe each path's own bytes."""
    if sys.stdout is None:
        raise ConfigError("standard output is closed; open it")
    if sys.stdout.isatty() and not null:
        lines = [*map(printable, lines)]
    elif not null and (split := next((line for line in lines if "\n" in line), None)):
        raise ConfigError(f"the name {split} holds a line break, so it would read as two paths; add --null or --json")
    end = b"\0" if null else b"\n"
    # A name that starts with a dash would be an option to the next program.
    sys.stdout.buffer.write(b"".join(os.fsencode("./" * line.startswith("-") + line) + end for line in lines))
    sys.stdout.buffer.flush()


def _write_gallery(
    path: str, title: str, sections: dict[str, list["Row"]], settings: "Settings", console: "JobObserver"
) -> None:
    from ..jobs.gallery.page import Gallery
    from ..sources.objects import Loader

    with contextlib.closing(Loader(settings.limits, settings.models[0].bit_depth)) as loader:
        gallery = Gallery(path, title, loader, console)
        for heading, rows in sections.items():
            for row in rows:
                gallery.add(row, heading)
        console.note(gallery.finish())
