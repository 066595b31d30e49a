"""`stoker bench`: whether storage keeps accelerators busy."""

from typing import Annotated

import typer

# With --check. Any other outcome proves nothing.
_EXIT_STATUS, _UNPROVEN = {"pass": 0, "miss": 1}, 3


def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="workload=NAME ++workload.KEY=VALUE...",
            help="unet3d, resnet50, cosmoflow or a workload of your own, and changes to it.",
        ),
    ] = None,
    config_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Look for DIR/workload/NAME.yaml.")] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Accelerators to emulate. Not needed under torchrun or mpirun.")
    ] = None,
    scale: Annotated[float, typer.Option(help="Shrink the data to this share, such as 0.01.")] = 1.0,
    steps: Annotated[
        int | None, typer.Option(min=1, max=1 << 30, help="With --scale, the steps of an epoch over all ranks.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 on a miss, and with 3 if the run proves nothing.")
    ] = False,
    cold: Annotated[bool, typer.Option("--cold", help="Empty the page cache of the data before each epoch.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e6, help="Seconds to wait for a batch or a rank.")] = 600.0,
    meet: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="A folder that ranks on several machines share.")
    ] = None,
) -> None:
    """Measure whether storage keeps accelerators busy, with DLIO's workloads and plugins.

    For example: stoker bench workload=unet3d --scale 0.01 --cold ++workload.workflow.generate_data=True
    """
    from stoker.tools.bench import launch, run

    outcome = run.bench(launch.Command(list(arguments or ()), config_dir, ranks, scale, cold, timeout, meet, steps))
    if check and (status := _EXIT_STATUS.get(str(outcome), _UNPROVEN)):
        raise typer.Exit(status)
