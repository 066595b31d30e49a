"""`stoker bench`: whether storage keeps accelerators busy."""

from typing import Annotated

import typer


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
    cold: Annotated[bool, typer.Option("--cold", help="Empty the page cache of the data before each epoch.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e6, help="Seconds to wait for a batch or a rank.")] = 600.0,
    meet: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="A folder that ranks on several machines share.")
    ] = None,
) -> None:
    """Measure whether storage keeps accelerators busy, with DLIO's workloads and plugins."""
    from stoker.tools.bench import launch, run

    run.bench(launch.Command(list(arguments or ()), config_dir, ranks, scale, cold, timeout, meet))
