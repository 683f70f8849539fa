"""Commands that read a run folder."""

from unpatch.cli.app import Count, Index, app
from unpatch.errors import UnpatchError


@app.command(sort_key=4)
def status(folder: str, /) -> None:
    """Show how far a run has come, also while it is going."""
    from unpatch.report.tables import make_report
    from unpatch.report.terminal import show_report
    from unpatch.report.writing import is_written
    from unpatch.store.folder import RunFolder

    run = RunFolder.existing(folder)
    report, progress = make_report(run), run.progress
    summary, state = report.summary, progress.get("state", "starting")
    if run.is_being_written:
        print(f"Running. {state}")
    elif len(summary) and summary["complete"].all():
        stale = " The report is missing or out of date: `unpatch report` writes it."
        print("Finished." + stale * (not is_written(run, report)))
    elif "finished" in progress:
        print(f"`unpatch {progress['finished']}` is finished. `unpatch run` does the rest.")
    else:
        print(f"Stopped at {state}. The same run command resumes it.")
    if len(summary):
        print(f"Evaluation: {summary['finished'].sum()} of {summary['planned'].sum()} rows.")
    show_report(report)


@app.command(sort_key=5)
def report(folder: str, /, *others: str, out: str | None = None) -> None:
    """Write the page, tables and figures of one run or of several, finished or not.

    Args:
        folder: A run folder.
        others: More run folders, for one set of tables over all of them.
        out: The folder for the report. Several runs need one; one run has its own `report`.
    """
    from unpatch.report.files import destination_of
    from unpatch.report.joint import joint_report
    from unpatch.report.runs import distinct_folders
    from unpatch.report.terminal import show_report
    from unpatch.report.writing import write_report_to

    runs = distinct_folders([folder, *others])
    destination = destination_of(out, runs)
    # It takes no lock, so that it works during a run: it writes nothing but the report.
    write_report_to(destination, made := joint_report(runs))
    show_report(made)
    print(f"Wrote {destination.path / 'index.html'}")


@app.command(sort_key=6)
def replay(
    folder: str,
    /,
    *,
    task: Index | None = None,
    episode: Index = 0,
    attack: str | None = None,
    exposure: str | None = None,
    defense: str | None = None,
    policy: str | None = None,
    suite: str | None = None,
    seed: str | None = None,
    most: Count = 3,
    out: str | None = None,
) -> None:
    """Make MP4s of stored episodes, undefended and defended side by side.

    Args:
        folder: The run folder.
        task: The run's first, unless given.
        episode: The number of the start.
        attack: Only cells with this attack; likewise exposure, defense, policy, suite and seed.
        most: Videos to make.
        out: Their folder. `videos` in the run folder, unless given.
    """
    from unpatch.store.folder import RunFolder
    from unpatch.store.path import StoragePath

    run = RunFolder.existing(folder)
    videos = run.path / "videos" if out is None else StoragePath.of(out)
    if videos.is_file() or videos.name.lower().endswith(".mp4"):
        raise UnpatchError(f"{videos} names a file, but --out is the folder for the videos.")
    from unpatch.flows.replay import replay

    named = {"attack": attack, "exposure": exposure, "defense": defense}
    named |= {"policy": policy, "suite": suite, "seed": seed}
    wanted = {key: name for key, name in named.items() if name}
    for file in replay(run, wanted, task, episode, most, videos):
        print(f"Wrote {file}")
