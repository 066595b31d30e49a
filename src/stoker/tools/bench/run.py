"""One run of `stoker bench`, from its command to its results."""

import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from stoker.messages import counted, size_text
from stoker.tools.bench import cache, generate, launch, layout, results, verdict, workload
from stoker.tools.bench.checkpoints import Checkpoints
from stoker.tools.bench.checks import settings_of
from stoker.tools.bench.display import Display
from stoker.tools.bench.feeds import Feed, OwnFeed
from stoker.tools.bench.launch import Command
from stoker.tools.bench.loop import Loop
from stoker.tools.bench.order import Share
from stoker.tools.bench.ranks import OverSockets, Ranks
from stoker.tools.bench.scale import scaled
from stoker.tools.bench.settings import Settings, Split
from stoker.tools.report import write_report, write_trace


def bench(command: Command) -> None:
    run = _Run(command)
    with launch.started(command) as ranks:
        run.go(ranks)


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
        self._settings = scaled(settings, command.scale)

    def go(self, ranks: Ranks) -> None:
        settings, self._ranks, self._display = self._settings, ranks, Display(speaks=not ranks.rank)
        for warning in self._warnings:
            self._display.warn(warning)
        if settings.debug:
            logging.basicConfig(level=logging.DEBUG)
        if self._command.cold:
            cache.require_evictable(settings.root)
        splits = [settings.train] * settings.do_train + [settings.valid] * settings.do_eval
        for split in splits:
            if not settings.steps(split, ranks.size):
                raise ValueError(
                    f"{counted(split.files * settings.num_samples_per_file, 'sample')} in {split.name} make no batch "
                    f"of {split.batch_size} on {counted(ranks.size, 'rank')}; use more files, or a smaller batch size"
                )
        with ExitStack() as stack:
            if settings.has_plugin and splits:
                stack.callback(_find_plugins(settings, self._workload.path))
            saves = settings.do_checkpoint and (settings.do_train or settings.num_checkpoints_write > 0)
            checkpoints = Checkpoints(settings, ranks) if saves else None
            if checkpoints:
                checkpoints.check()
            if settings.generate_data:
                generate.generate(settings, ranks, self._display)
            if splits or checkpoints:
                self._measure(splits, checkpoints, stack)
        if splits and not settings.keep_files:
            generate.delete(settings, ranks, self._display)

    def _share(self, split: Split, used: bool) -> Share:
        paths = list[str]()
        if used and not self._settings.is_synthetic:
            paths, warning = layout.discover(self._settings, split)
            if warning:
                self._display.warn(warning)
        return Share(self._settings, split, paths, self._ranks.rank, self._ranks.size)

    def _measure(self, splits: list[Split], checkpoints: Checkpoints | None, stack: ExitStack) -> None:
        settings, ranks, command, display = self._settings, self._ranks, self._command, self._display
        train, valid = (self._share(split, split in splits) for split in (settings.train, settings.valid))
        facts = results.host_facts()
        hosts = ranks.gather({name: facts[name] for name in ("hostname", "host_cpu_count", "host_memory_GB")})
        about = self._caching(train if settings.do_train else valid, hosts)
        make: Any = OwnFeed
        if settings.has_plugin:
            from stoker.tools.bench.plugins import feeds, stage

            kind = feeds.LoaderFeed if settings.data_loader_classname else feeds.ReaderFeed
            make = partial(kind, stage.Stage(settings, train, valid, [host["hostname"] for host in hosts]))
        opened: dict[str, tuple[Share, Feed]] = {}
        for share in (share for share in (train, valid) if share.split in splits):
            opened[share.split.name] = share, (feed := make(share, command.timeout))
            stack.callback(feed.close)
            feed.start()
        folder = ranks.gather(self._output_folder())[0]
        os.makedirs(folder, exist_ok=True)
        stack.callback(display.save, os.path.join(folder, settings.log_file))
        loop = Loop(settings, ranks, display, command.cold)
        loop.run(opened, checkpoints)
        for _, feed in opened.values():
            feed.finish()
        summary = results.summarize(settings, ranks, loop) | facts | about
        summary |= {"cold": command.cold, "scale": command.scale}
        # What a plugin has read may have been miscounted.
        in_doubt = self._sizes_differ(loop, summary["bytes_read"]) and not settings.has_plugin
        results.save_rank(
            folder, settings, ranks.rank, loop, facts | {"potential_caching": max(about["potential_caching"])}
        )
        record = verdict.record(settings, ranks, loop, summary, display.warnings, in_doubt)
        if ranks.rank:
            return
        results.save(folder, "summary.json", summary)
        write_report(record, os.path.join(folder, "report.html"))
        write_trace(record, os.path.join(folder, "trace.json"))
        if self._workload.output_subdir:
            os.makedirs(saved := os.path.join(folder, self._workload.output_subdir), exist_ok=True)
            results.save(saved, "overrides.yaml", command.arguments)
            with open(os.path.join(saved, "config.yaml"), "w") as file:
                file.write(self._workload.as_yaml())
        for line in (*results.console_lines(summary), record.verdict, f"Results and report.html are in {folder}"):
            display.say(line)

    def _output_folder(self) -> str:
        if given := self._settings.output_folder or self._workload.run_dir:
            return os.path.abspath(os.path.expanduser(given))
        name = "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in self._settings.model[:100])
        folder = first = os.path.abspath(os.path.join("hydra_log", name, time.strftime("%Y-%m-%d-%H-%M-%S")))
        number = 1
        while os.path.exists(folder):
            folder = f"{first}-{(number := number + 1)}"
        return folder

    def _caching(self, share: Share, hosts: list[dict[str, Any]]) -> dict[str, Any]:
        machines = {host["hostname"]: host for host in hosts}
        each = layout.mean_size(share.paths) * len(share.paths) / len(hosts)
        sizes = [each * sum(host["hostname"] == name for host in hosts) for name in machines]
        memories = [host["host_memory_GB"] for host in machines.values()]
        fits = [int(size <= memory * 2**30) for size, memory in zip(sizes, memories, strict=True)]
        if share.paths and any(fits) and not (self._command.cold or self._settings.odirect):
            self._display.warn(
                f"the page cache could hold the data ({size_text(sizes[fits.index(1)])} on a machine with "
                f"{size_text(memories[fits.index(1)] * 2**30)}), so this may measure memory and not storage; "
                "pass --cold, or use five times as much data as memory"
            )
        return {
            "num_hosts": len(machines),
            "host_cpu_count": [host["host_cpu_count"] for host in machines.values()],
            "host_memory_GB": memories,
            "data_size_per_host_GB": max(sizes) / 2**30,
            "potential_caching": fits,
        }

    def _sizes_differ(self, loop: Loop, read: int) -> bool:
        """Return whether the sizes differ, and warn if they do."""
        settings = self._settings
        samples = sum(len(block.proc) * block.batch_size for block in loop.blocks) * self._ranks.size
        encoded = settings.compression != "none" or settings.format in ("csv", "jpeg", "png", "parquet")
        if not samples or settings.is_synthetic or encoded or 0.5 < read / samples / settings.sample_bytes < 2:
            return False
        cause = "the data may be from another workload or scale"
        if settings.has_plugin:
            cause = "a plugin's bytes are counted by Linux, which does not see a memory map of cached pages"
        self._display.warn(
            f"{size_text(read / samples)} were read for each sample, and the workload has "
            f"{size_text(settings.sample_bytes)}; {cause}"
        )
        return True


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
