"""One run of `stoker bench`, from its command to its results."""

import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from stoker.messages import counted
from stoker.storage.remote.urls import is_url
from stoker.tools.bench import cache, generate, launch, record, results, stores, survey, verdict, workload
from stoker.tools.bench.advice import wants_a_lone_read
from stoker.tools.bench.checkpoints import Checkpoints
from stoker.tools.bench.checks import settings_of
from stoker.tools.bench.display import Display
from stoker.tools.bench.feeds import Feed, OwnFeed
from stoker.tools.bench.launch import Command
from stoker.tools.bench.loop import Loop
from stoker.tools.bench.measurement import Measurement, Setup, measured
from stoker.tools.bench.order import Share
from stoker.tools.bench.ranks import OverSockets, Ranks
from stoker.tools.bench.scale import scaled
from stoker.tools.bench.settings import Settings
from stoker.tools.report import Run, write_report, write_trace


def bench(command: Command) -> str | None:
    """Run a workload, and return its verdict's outcome, or None if it only generated data."""
    run = _Run(command)
    with launch.started(command) as ranks:
        return run.go(ranks)


def follow(command: str, rank: str, link: str) -> None:
    """Run as a rank that `--ranks` has started. Rank 0 reports its failure."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    given = Command(**json.loads(command))
    os.set_inheritable(int(link), False)
    ranks = OverSockets(int(rank), given.ranks or 1, [socket.socket(fileno=int(link))], given.timeout)
    try:
        with launch.closing(ranks):
            _Run(given).go(ranks)
    except Exception:
        sys.exit(1)


class _Run:
    def __init__(self, command: Command) -> None:
        self._command, self._workload = command, workload.load(command.arguments, command.config_dir)
        settings, self._warnings = settings_of(self._workload)
        self._settings = scaled(settings, command.scale, command.steps)

    def go(self, ranks: Ranks) -> str | None:
        self._ranks, self._display, outcome = ranks, Display(speaks=not ranks.rank), None
        for warning in self._warnings:
            self._display.warn(warning)
        settings = self._settings
        if settings.debug:
            logging.basicConfig(level=logging.DEBUG)
        # Nothing of an object store is kept on this machine, so its reads are always cold.
        self._evicts = self._command.cold and not is_url(settings.root)
        splits = ["train"] * settings.do_train + ["valid"] * settings.do_eval
        if self._evicts and splits:
            cache.require_evictable(settings.root)
        counts = settings.num_checkpoints_write, settings.num_checkpoints_read
        saves = settings.do_checkpoint and (settings.do_train or max(counts) > 0)
        with ExitStack() as stack:
            if settings.has_plugin and splits:
                stack.callback(_find_plugins(settings, self._workload.path))
                settings = self._settings = _with_own_format(settings)
            if settings.generate_data:
                self._require_batches(splits)
                if saves:
                    Checkpoints(settings, ranks, 0).check()
                generate.generate(settings, ranks, self._display)
            if splits or saves:
                outcome = self._measure(splits, saves, stack)
        if splits and not settings.keep_files:
            generate.delete(settings, ranks, self._display)
        return outcome

    def _require_batches(self, splits: list[str]) -> None:
        settings, ranks = self._settings, self._ranks.size
        for split in (settings.train, settings.valid):
            if split.name in splits and not settings.steps(split, ranks):
                raise ValueError(
                    f"{counted(split.samples, 'sample')} in {split.name} make no batch of {split.batch_size} on "
                    f"{counted(ranks, 'rank')}; use more files, or a smaller batch size"
                )

    def _measure(self, splits: list[str], saves: bool, stack: ExitStack) -> str:
        ranks, command, display = self._ranks, self._command, self._display
        train, valid = survey.shares(self._settings, splits, ranks, display)
        settings = self._settings = train.settings
        self._require_batches(splits)
        facts, judged = results.host_facts(), train if settings.do_train else valid
        hosts = ranks.gather({name: facts[name] for name in ("hostname", "host_cpu_count", "host_memory_GB")})
        names = [host["hostname"] for host in hosts]
        about, cacheable = survey.caching(judged, hosts, command.cold, display)
        checkpoints = self._checkpoints(names) if saves else None
        feeds = self._feeds(train, valid, splits, names, stack)
        folder = ranks.gather(self._output_folder())[0]
        os.makedirs(folder, exist_ok=True)
        stack.callback(display.save, os.path.join(folder, settings.log_file))
        loop = Loop(settings, ranks, display, self._evicts)
        loop.run(feeds, checkpoints)
        summary = results.summarize(settings, ranks, loop) | facts | about
        summary |= {"cold": command.cold, "scale": command.scale}
        reading = None
        if splits:
            setup = survey.setup_of(judged, ranks, names.count(facts["hostname"]), cacheable, command)
            reading = setup, self._measurement(setup, loop, *feeds[judged.split.name], summary["metric"])
            result = verdict.judge(*reading)
        else:
            flushed = settings.checkpoint_fsync or is_url(settings.checkpoint_root)
            cold = all(ranks.gather(checkpoints and checkpoints.reads_are_cold))
            result = verdict.of_checkpoints(summary["metric"], flushed, cold)
        for _, feed in feeds.values():
            feed.finish()
        summary["verdict"] = result._asdict()
        if reading:
            summary["verdict"] |= {"setup": asdict(reading[0]), "measurement": asdict(reading[1])}
        caching = {"potential_caching": max(about["potential_caching"])}
        results.save_rank(folder, settings, ranks.rank, loop, facts | caching)
        run = record.record(settings, ranks, loop, summary, result, reading, display.warnings)
        if not ranks.rank:
            self._publish(folder, summary, run)
        return result.outcome

    def _checkpoints(self, hosts: list[str]) -> Checkpoints:
        shift = hosts.count(hosts[0]) * self._settings.checkpoint_recovery_rank_shift
        if shift == len(hosts):
            self._display.warn("checkpoint.recovery_rank_shift has no effect, as all the ranks are on one machine")
        checkpoints = Checkpoints(self._settings, self._ranks, shift)
        checkpoints.check()
        return checkpoints

    def _feeds(
        self, train: Share, valid: Share, splits: list[str], hosts: list[str], stack: ExitStack
    ) -> dict[str, tuple[Share, Feed]]:
        make: Any = OwnFeed
        if self._settings.has_plugin and splits:
            from stoker.tools.bench.plugins import feeds, stage

            kind = feeds.LoaderFeed if self._settings.data_loader_classname else feeds.ReaderFeed
            make = partial(kind, stage.Stage(self._settings, train, valid, hosts))
        opened: dict[str, tuple[Share, Feed]] = {}
        for share in (share for share in (train, valid) if share.split.name in splits):
            opened[share.split.name] = share, (feed := make(share, self._command.timeout))
            stack.callback(feed.close)
            feed.start()
        return opened

    def _measurement(self, setup: Setup, loop: Loop, share: Share, feed: Feed, metric: dict[str, Any]) -> Measurement:
        meter, au = loop.meters[share.split.name], metric[f"{setup.split}_au_mean_percentage"] / 100
        found = measured(setup, self._ranks.gather(meter.sums), meter.fewest_steps, au, share.sample_bytes)
        if verdict.judge(setup, found).outcome == "miss" and wants_a_lone_read(setup, found):
            return replace(found, latency_alone=loop.lone_latency(share, feed))
        return found

    def _publish(self, folder: str, summary: dict[str, Any], run: Run) -> None:
        results.save(folder, "summary.json", summary)
        write_report(run, os.path.join(folder, "report.html"))
        write_trace(run, os.path.join(folder, "trace.json"))
        if self._workload.output_subdir:
            os.makedirs(saved := os.path.join(folder, self._workload.output_subdir), exist_ok=True)
            results.save(saved, "overrides.yaml", list(map(stores.shown_override, self._command.arguments)))
            with open(os.path.join(saved, "config.yaml"), "w") as file:
                file.write(self._workload.as_yaml())
        figures = (f"{name + ':':<14}{figure}" for name, figure in run.figures.items())
        for line in (*results.console_lines(summary), *figures, run.verdict, *run.advice):
            self._display.say(line)
        self._display.say(f"Results and report.html are in {folder}")

    def _output_folder(self) -> str:
        if given := self._settings.output_folder or self._workload.run_dir:
            return os.path.abspath(os.path.expanduser(given))
        name = "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in self._settings.model[:100])
        folder = first = os.path.abspath(os.path.join("hydra_log", name, time.strftime("%Y-%m-%d-%H-%M-%S")))
        number = 1
        while os.path.exists(folder):
            folder = f"{first}-{(number := number + 1)}"
        return folder


def _with_own_format(settings: Settings) -> Settings:
    """Name the format after a plugin's extension, if the workload names none and generates nothing."""
    from stoker.tools.bench.plugins import files

    if "format" in settings.stated or settings.generate_data or not (extensions := files.extensions(settings)):
        return settings
    return replace(settings, format=extensions[0].lstrip("."))


def _find_plugins(settings: Settings, workload: str) -> Any:
    """Raise now if a class is missing. Return what takes DLIO's names away again."""
    from stoker.tools.bench.plugins import names

    names.provide()
    names.extend_path(settings, workload)
    try:
        if settings.reader_classname:
            names.reader_class(settings.reader_classname)
        if settings.data_loader_classname:
            names.loader_class(settings.data_loader_classname)
    except BaseException:
        names.withdraw()
        raise
    return names.withdraw
